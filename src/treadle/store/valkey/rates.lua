-- The buckets of core/rates.py. ARGV: whether to take only what is there now, and then for each key
-- its rate, its capacity and the amount. Returns the seconds until all amounts are covered.
local wait, used = 0, {}
for n, key in ipairs(KEYS) do
  local rate, capacity, amount = ARGV[3 * n - 1], ARGV[3 * n], ARGV[3 * n + 1]
  local old = redis.call('HMGET', key, 'used', 'at')
  local refilled = math.max(now - (old[2] or now), 0) / 1000000 * rate
  used[n] = math.max(math.max((old[1] or 0) - refilled, 0) + amount, 0)
  wait = math.max(wait, (used[n] - capacity) / rate)
end
if wait == 0 or ARGV[1] == '0' then
  for n, key in ipairs(KEYS) do
    redis.call('HSET', key, 'used', tostring(used[n]), 'at', whole(now))
    keep_for(math.min(used[n] / ARGV[3 * n - 1], 1e9), key) -- by when it is full again
  end
end
return tostring(wait)
