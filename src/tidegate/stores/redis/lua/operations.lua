-- The operations, and their reads and writes. All reads come first, as errors undo nothing.

local function read_claim(text)
  local cost, patience, block, capacity, shadow, start = unpack('<ddddB', text)
  local meters = {}
  for label in string.gmatch(sub(text, start), '[^:]+:') do meters[#meters + 1] = meter_named(label) end
  return {
    cost = cost, patience = patience, block = block, capacity = capacity, shadow = shadow == 1,
    meters = meters,
  }
end

local function weigh(claim, record)
  local cost, patience, block, meters = claim.cost, claim.patience, claim.block, claim.meters
  if cost > claim.capacity then return 2 * HORIZON, record, record end
  if cost > 0 and #meters == 1 and (record == '' or wrote(meters[1], record)) then
    local wait, charged = meters[1].step(record, now, cost)
    if wait == 0 or (patience < wait and wait < HORIZON and block == 0) then
      return wait, record, charged
    end
  end

  local slots = load(record)
  local blocked_until = mark_expiry(slots, BLOCK)
  if cost == 0 then return max(blocked_until - now, 0), record, record end
  local start = max(now, blocked_until, mark_expiry(slots, QUEUE))

  local at, charges = start, {}
  for index, meter in ipairs(meters) do
    local slot, wait = slot_for(meter, slots), nil
    if slot ~= (slots[meter.family] or '') then
      put(slots, meter.family, slot)
      record = dump(slots)
    end
    wait, charges[index] = meter.step(slot, start, cost)
    at = max(at, start + wait)
  end

  if at - now > patience then
    if block > 0 and blocked_until == 0 then
      put_mark(slots, BLOCK, now + block, BLOCKED)
      record, at = dump(slots), max(at, now + block)
    end
    return at - now, record, record
  end
  for index, meter in ipairs(meters) do
    local _, charged = nil, charges[index]
    if at > start then _, charged = meter.step(slots[meter.family] or '', at, cost) end
    put(slots, meter.family, charged)
  end
  if at > now then put_mark(slots, QUEUE, at, LIMITED) end
  return at - now, record, dump(slots)
end

local function refund(claim, record, wait, charged, charged_at, spared)
  if record == charged then return spared end
  if wait > 0 and now < charged_at + wait then return record end
  local slots, receipts = load(record), load(charged)
  for _, meter in ipairs(claim.meters) do
    local family = meter.family
    if slots[family] and receipts[family] then
      put(slots, family, meter.refund(slot_for(meter, slots), now, claim.cost, receipts[family]))
    end
  end
  return dump(slots)
end

-- A swap that loses a race holds the key for its second try, so hits cannot starve it. A hold is
-- "held", its end on the server's clock and its owner's token, in front of the record.
local records, was_held = {}, false
for index, key in ipairs(KEYS) do
  local record = call('GET', key) or ''
  if #record >= 20 and sub(record, 1, 4) == 'held' then
    local ends, owner = unpack('<I8c8', record, 5)
    local in_force = server_time < ends and ends <= server_time + 1e6
    if in_force and action ~= 'read' and not (action == 'swap' and owner == ARGV[5]) then
      return redis.error_reply('HELD for a moment')
    end
    record, was_held = sub(record, 21), true
  end
  if action ~= 'read' and string.find(record, '^[2-9]') then
    return redis.error_reply('NEWER ' .. sub(record, 1, 1))
  end
  records[index] = record
end

local function write(index, record, hold)
  if record == records[index] and not (hold or was_held) then return end
  if record == '' and not hold then return call('DEL', KEYS[index]) end
  local life = min(max(expiry(record) - now, 0), HORIZON)
  call('SET', KEYS[index], (hold or '') .. record, 'PX', string.format('%d', life / 1000 + margin))
end

if action == 'admit' then
  local reply = { now, 1 }
  for index = 1, #KEYS do
    local claim = read_claim(ARGV[2 + index])
    local wait, spared, charged = weigh(claim, records[index])
    if wait > claim.patience and not claim.shadow then reply[2] = 0 end
    reply[3 * index], reply[3 * index + 1], reply[3 * index + 2] = wait, spared, charged
  end
  for index = 1, #KEYS do
    write(index, reply[3 * index + 1 + reply[2]])
    if reply[2] == 0 then reply[3 * index + 2] = '' end
  end
  return reply
elseif action == 'refund' then
  write(1, refund(read_claim(ARGV[3]), records[1], ARGV[4] + 0, ARGV[5], ARGV[6] + 0, ARGV[7]))
elseif action == 'adjust' then
  local claim, slots = read_claim(ARGV[3]), load(records[1])
  for _, meter in ipairs(claim.meters) do
    put(slots, meter.family, meter.adjust(slot_for(meter, slots), now, claim.cost))
  end
  write(1, dump(slots))
elseif action == 'block' then
  local slots = load(records[1])
  put_mark(slots, BLOCK, max(now + ARGV[3], mark_expiry(slots, BLOCK)), BLOCKED)
  write(1, dump(slots))
elseif action == 'swap' then
  local guess_lag, hold = ARGV[7] == '' and 0 or now - ARGV[7], ARGV[6] + 0
  if records[1] == ARGV[3] and 0 <= guess_lag and guess_lag < 50000 then
    write(1, ARGV[4])
    return { '', now, 1 }
  end
  write(1, records[1], hold > 0 and pack('<c0I8c0', 'held', server_time + hold, ARGV[5]))
  return { records[1], now }
else
  return { records[1], now }
end
return nil
