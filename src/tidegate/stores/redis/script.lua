-- The usual admission and settlement, as tidegate.algorithms makes them, and a swap for the rest.
-- Change the two together: a differential test holds them equal, byte for byte.
--
-- ARGV has the action, the time in microseconds (or nothing, for the server's), and what script.py
-- sends for each key. The reply has the time, 1 if the action was done, and the records as found.
--
-- Redis hashes every byte of each new string, and `pack` copies its strings a byte at a time. So
-- what may be long is joined with `..`, and as seldom as possible.

local KEYS, ARGV, max = KEYS, ARGV, math.max
local call, pack, unpack, sub = redis.call, struct.pack, struct.unpack, string.sub
local action, clock = ARGV[1], call('TIME')
local server_time = clock[1] * 1000000 + clock[2]
-- A record outlives its last use by a margin in milliseconds. A given clock may stand still.
local now, margin = server_time, 1000
if ARGV[2] ~= '' then now, margin = ARGV[2] + 0, 3600000 end

-- A swap that loses twice holds its keys for a third try, so that hits cannot starve it. A hold is
-- "held", its end on the server's clock and its owner's token, in front of the record.
local reply, held = { now, 0, '' }, false
for index = 1, #KEYS do
  local record = call('GET', KEYS[index]) or ''
  if #record >= 20 and sub(record, 1, 4) == 'held' then
    local ends, owner = unpack('<I8c8', record, 5)
    local mine = action == 'swap' and owner == ARGV[4]
    if action ~= 'read' and not mine and server_time < ends and ends <= server_time + 1e6 then
      return redis.error_reply('HELD for a moment')
    end
    record, held = sub(record, 21), true
  end
  reply[index + 2] = record
end
if action == 'read' then return reply end

local function write(key, record, expires)
  if record == '' then return call('DEL', key) end
  local life = expires > now and (expires - now) / 1000 or 0
  call('SET', key, record, 'PX', string.format('%d', life - life % 1 + margin))
end

-- A swap has the time that it guessed, if any, its token and how long to hold. Then for each key
-- come the record that it saw, the new one and its expiry. With none of those, it only lets go.
if action == 'swap' then
  local lag, hold = ARGV[3] == '' and 0 or now - ARGV[3], ARGV[5] + 0
  local wins = 0 <= lag and lag < 300000
  for index = 1, #KEYS do wins = wins and reply[index + 2] == ARGV[3 * index + 3] end
  local front = hold > 0 and not wins and pack('<c0I8c0', 'held', server_time + hold, ARGV[4])
  for index, key in ipairs(KEYS) do
    local found, record = reply[index + 2], ARGV[3 * index + 4]
    if wins and record ~= found then write(key, record, ARGV[3 * index + 5] + 0)
    elseif found == '' and (front or held) then write(key, front or '', now)
    elseif front or held then call('SET', key, (front or '') .. found, 'KEEPTTL') end
  end
  reply[2] = wins and 1 or 0
  return reply
end

-- Returns a rate's field with `cost` added, its expiry, and the usage that still counted before.
-- The field is false if the cost does not fit, and nil if Python must decide. A negative cost is a
-- refund of the charge that was made at the time `at`.
local function change(field, kind, label, cost, most, period, reach, first, second, tag, at)
  local start, size, time, count = #label + 1, #field - #label, 0, 0
  if field ~= '' then
    local entry = kind == 'l' and 8 or kind == 's' and 24 or 16 + #tag
    local grown = size > 0 and size % entry == 0 and (kind == 'l' or kind == 'r')
    if size ~= entry and not grown then return end
    if kind == 'r' then time, count = unpack('<I8xI7', field, start)
    elseif kind == 'l' then time, count = unpack('<I8', field, #field - 7), size / 8
    else time, count = unpack('<I8', field, start), unpack('<I8', field, start + 8 + #tag) end
    if count < 0 or count >= 2 ^ 52 or time >= now + reach then return end
    if tag ~= '' and sub(field, start + 8, start + 15) ~= tag then return end
  end
  if kind ~= 'b' and count + cost >= 1e15 then return end

  if kind == 'r' then -- a rolling window, whose grain is `first`
    local lapses, live, base, older = max(time, now + period), start + 16, 0, ''
    if time <= now then time, count, field = 0, 0, '' end
    while live < #field do
      local ends, running = unpack('<I8xI7', field, live)
      if ends > lapses - period then break end
      live, base = live + 16, running
    end
    if base > count or #field + 1 - live >= 33 * 16 then return end
    if count + cost - base > most then return false end
    if action == 'admit' then
      if size > 16 then older = sub(field, live > start + 16 and live - 16 or live) end
      if time - time % first ~= lapses - lapses % first then
        older = older .. sub(field, start, start + 15)
      end
      return label .. pack('<I8BI7', lapses, 15, count + cost) .. older, lapses
    end
    -- A settlement writes the entries anew, with totals from zero.
    local entries, newest, last, total = sub(field, live) .. sub(field, start, start + 15), '', 0, 0
    local due = cost < 0 and at + period
    if due and due <= lapses - period then return end
    if not due then entries = entries .. pack('<I8BI7', lapses, 15, count + cost) end
    for place = 1, #entries, 16 do
      local ends, running = unpack('<I8xI7', entries, place)
      local part, grain = running - base, ends - ends % first
      if part <= 0 or (ends > time and running <= count) then return end
      if due and ends >= due then part, due = part + (grain <= due and cost or 0), false end
      if part > 0 then
        if grain ~= last - last % first then older = older .. newest end
        newest, last, total = pack('<I8BI7', ends, 15, total + part), ends, total + part
      end
      base = running
    end
    return newest ~= '' and label .. newest .. older or '', last, count
  elseif kind == 'b' then -- a bucket that drains by `first`; a refunded charge left it at `second`
    if now > time then time, count = now, max(count - (now - time) * first, 0) end
    if cost < 0 then cost = max(cost, max(time - at, 0) * first - second) end
    if at > 0 and cost >= 0 then return end
    if count > 0 and count + cost > most then return false end
    local level = count + cost
    if level >= 2 ^ 52 or (action ~= 'admit' and level > 9e14 * first) then return end
    return level > 0 and pack('<c0I8I8', label, time, level) or '', time + level / first, count
  elseif kind == 'f' then -- a fixed window; a calendar's is known from `first` to its end, `second`
    if second > 0 and (now < first or now >= second) then return end
    if now >= time then time, count = second > 0 and second or now - now % period + period, 0 end
    if cost < 0 and time ~= at + 1 then return elseif count + cost > most then return false end
    return count + cost > 0 and pack('<c0I8c0I8', label, time, tag, count + cost) or '', time, count
  elseif kind == 's' then -- a sliding window
    local previous = 0
    if now < time then previous = unpack('<I8', field, start + 16)
    elseif now < time + period then time, count, previous = time + period, 0, count
    else time, count = now - now % period + period, 0 end
    local used = count + previous
    if used >= 1e15 or (cost < 0 and (at >= time or at < time - 2 * period)) then return end
    if cost < 0 and at < time - period then previous = max(previous + cost, 0)
    else count = max(count + cost, 0) end
    if count + previous > most then
      -- Rounding can make two products equal, but cannot change their order.
      local spare = (most - count) * period - 1.0 * previous * (time - now)
      if spare < 0 or count > most then return false elseif spare == 0 then return end
    end
    field = count + previous > 0 and pack('<c0I8I8I8', label, time, count, previous) or ''
    return field, count > 0 and time + period or time, used
  end
  -- A log, with an entry for each unit of cost.
  if now > time then time = now end
  while count > 0 and unpack('<I8', field, start) <= time - period do
    start, count = start + 8, count - 1
  end
  if count + cost > most then return false elseif count + cost > 10000 then return end
  local entries = string.rep(pack('<I8', cost > 0 and time or at), math.min(math.abs(cost), 10000))
  if cost > 0 then return label .. sub(field, start) .. entries, time + period, count end
  local from, to = string.find(field, entries, start, true)
  if not from or (from - start) % 8 > 0 then return end
  entries = sub(field, start, from - 1) .. sub(field, to + 1)
  if entries == '' then return '', 0, count end
  return label .. entries, unpack('<I8', entries, #entries - 7) + period, count
end

-- Redis builds a script's functions anew on each call, so the commonest one ends here: a hit that
-- fits the only rate of its only key.
local RATE = '<c1Bc0ddddddBc0d'
if action == 'admit' and #KEYS == 1 and sub(ARGV[3], 1, 1) == '!' then
  local kind, label, cost, most, period, reach, first, second, tag, at, after =
    unpack(RATE, ARGV[3], 2)
  if after > #ARGV[3] and (reply[3] == '' or sub(reply[3], 1, #label) == label) then
    local field, expires =
      change(reply[3], kind, label, cost, most, period, reach, first, second, tag, at)
    if field then write(KEYS[1], field, expires) end
    reply[2] = field and 1 or 0
    return reply
  end
end

-- Returns the expiry of a mark, or nil if Python must look at the field, as at another plan's.
local function expiry_of(field)
  local name, start = string.match(field, '^1!(%l+):().........')
  if not name then return end
  local expires = unpack('<I8', field, start)
  local matters = name == 'queue' or name == 'clock'
    or name == (action == 'admit' and 'block' or 'reset')
  if expires <= now or (expires < now + 3e15 and not matters) then return expires end
end

local function split(record)
  if sub(record, 1, 2) ~= '1+' then return { record ~= '' and record or nil } end
  local fields, start = {}, 3
  while start + 3 <= #record do
    local size = unpack('<I4', record, start)
    if size == 0 or size > #record - start - 3 or #fields > 15 then return end
    fields[#fields + 1], start = sub(record, start + 4, start + 3 + size), start + 4 + size
  end
  return fields
end

-- It goes backwards, because a long mark comes first, and is then copied once.
local function join(fields)
  local first, rest = '', ''
  for index = #fields, 1, -1 do
    if fields[index] ~= '' then
      first, rest = fields[index], first ~= '' and pack('<I4', #first) .. first .. rest or ''
    end
  end
  return rest ~= '' and '1+' .. pack('<I4', #first) .. first .. rest or first
end

-- Changes each rate of `figures` in `fields`. Returns their last expiry, or else as `change` does.
local function change_all(fields, figures)
  local found, own, latest, fits, place = #fields, {}, 0, true, 2
  while place < #figures do
    local kind, label, cost, most, period, reach, first, second, tag, at, after =
      unpack(RATE, figures, place)
    local index = found
    while index > 0 and sub(fields[index], 1, #label) ~= label do index = index - 1 end
    local field, expires, used =
      change(fields[index] or '', kind, label, cost, most, period, reach, first, second, tag, at)
    -- Python leaves a mark where a settlement empties one rate of several.
    if field == nil or found + #own > 30 or (field == '' and found > 1) then return end
    if field and field ~= '' and expires > latest then latest = expires end
    -- A hit puts its fields last. A settlement leaves those that still count in their places.
    if index > 0 then fields[index], own[-index] = '', true end
    fields[field and action == 'settle' and used > 0 and index or #fields + 1] = field or ''
    own[#own + 1], fits, place = true, fits and field, after
  end
  for index = 1, found do
    local expires = own[-index] and latest or expiry_of(fields[index])
    if not expires then return elseif expires > latest then latest = expires end
    if expires <= now and not own[-index] then fields[index] = '' end
  end
  return fits and latest
end

-- Makes a correction, and notes its sender and stamp in the mark of deliveries.
local function settle(fields, figures, delivery)
  local sender, stamp, lasts = unpack('<c8dd', delivery)
  local expires, body = 0, ''
  for index, field in ipairs(fields) do
    if #field >= 16 and sub(field, 1, 7) == '1!sent:' then
      expires = unpack('<I8', table.remove(fields, index), 8)
      body = expires > now and sub(field, 17) or ''
    end
  end
  local found = string.find(body, sender, 1, true)
  if #body % 16 > 0 or expires > now + 3e15 or (found and found % 16 ~= 9) then return end
  if found and unpack('<I8', body, found - 8) >= stamp then return end
  if found then body = sub(body, 1, found - 9) .. sub(body, found + 8) end
  body, expires = body .. pack('<I8', stamp) .. sender, max(expires, now + lasts)
  if #body > 64 * 16 and unpack('<I8', body) < now - 600e6 then body = sub(body, 17) end
  local latest = change_all(fields, figures)
  fields[#fields + 1] = '1!sent:' .. pack('<I8B', expires, 1) .. body
  return latest and max(latest, expires)
end

-- Errors undo nothing, so every key is worked out before any is written. A claim's figures begin
-- with "!" if it must fit, "?" if it is charged only where it fits, and "0" if it costs nothing.
local records, expiries = {}, {}
for index = 1, #KEYS do
  local fields, figures, expires = split(reply[index + 2]), ARGV[index + 2], nil
  if fields and action == 'admit' then expires = change_all(fields, figures)
  elseif fields then expires = settle(fields, figures, ARGV[#KEYS + index + 2]) end
  local need = sub(figures, 1, 1)
  if expires == nil or (not expires and need == '!') then return reply end
  if expires and need ~= '0' then records[index], expiries[index] = join(fields), expires end
end
for index = 1, #KEYS do
  if records[index] then write(KEYS[index], records[index], expiries[index]) end
end
reply[2] = 1
return reply
