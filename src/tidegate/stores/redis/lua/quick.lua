-- The files in this directory are joined into one script, the twin of tidegate.algorithms.
-- Change the two together: a differential test holds them equal, byte for byte.
--
-- ARGV[1] is the time in microseconds, or empty for the server's. ARGV[2] is the action.
-- Redis builds a script's functions anew on each call, so the commonest case, a hit that passes
-- on one bucket or window with numbers that fit a double, returns before any is defined.

local call, pack, unpack, sub = redis.call, struct.pack, struct.unpack, string.sub

local clock = call('TIME')
local server_time = clock[1] * 1e6 + clock[2]
-- A record outlives its last use by a margin in milliseconds. A given clock may stand still.
local now, margin = server_time, 1000
if ARGV[1] ~= '' then now, margin = ARGV[1] + 0, 3600000 end

local action, stored = ARGV[2], nil
if #action > 8 then
  local kind, added, most, scale, label = unpack('<c1ddds', action)
  local start = #label + 1
  stored = call('GET', KEYS[1]) or ''
  local fresh, charged, life = stored == '', nil, nil
  if fresh or (#stored == #label + (kind == 's' and 24 or 16) and sub(stored, 1, #label) == label) then
    local time, count, previous = 0, 0, 0
    if not fresh then time, count = unpack('<I8I8', stored, start) end
    if count >= 2 ^ 52 or time >= 2 ^ 52 then
      -- Left to the exact arithmetic below.
    elseif kind == 'b' then
      if now > time then time, count = now, count - (now - time) * scale end
      if count <= 0 or count + added <= most then
        count = (count > 0 and count or 0) + added
        charged, life = pack('<c0I8I8', label, time, count), time - now + count / scale
      end
    elseif kind == 'f' then
      if now >= time then time, count = now - now % scale + scale, 0 end
      if count + added <= most then
        charged, life = pack('<c0I8I8', label, time, count + added), time - now
      end
    else
      if now < time then previous = unpack('<I8', stored, start + 16)
      elseif now < time + scale then time, count, previous = time + scale, 0, count
      else time, count = now - now % scale + scale, 0 end
      if count + added + previous <= most then
        charged = pack('<c0I8I8I8', label, time, count + added, previous)
        life = time + scale - now
      end
    end
  end
  if charged then
    call('SET', KEYS[1], charged, 'PX', string.format('%d', life / 1000 + margin))
    return pack('<I8c0c0', now, charged, stored)
  end
  action = 'admit'
end
