-- Shared memory. A scope holds the values of one run, or a user's other values, in two keys:
--   cells, a hash: for each field its value (v), its origin (o), its version (n) and its size (s)
--   order, a sorted set: the fields by their numbers
-- A number is the time of the write, so it tells both what a watcher has not seen and what has
-- expired. A field begins with its namespace and its agent. `written` orders all of a user's values.
local cells, order, written = KEYS[4], KEYS[5], KEYS[6]
local seconds, scope, verb = ARGV[2], ARGV[3], ARGV[4]
local expired = whole(now - seconds * 1000000)
local PAGE_VALUES, PAGE_BYTES = 200, 1024 * 1024

local function count(cell)
  return tonumber(redis.call('HGET', cells, cell) or 0)
end

local function remove(field)
  redis.call('HINCRBY', cells, 'total', whole(0 - count('s' .. field)))
  redis.call('HDEL', cells, 'v' .. field, 'o' .. field, 'n' .. field, 's' .. field)
  redis.call('ZREM', order, field)
  redis.call('ZREM', written, scope .. field)
end

local function fields(start, after)
  local found = {}
  for _, field in ipairs(redis.call('ZRANGEBYSCORE', order, '(' .. after, '+inf')) do
    if field:sub(1, #start) == start then
      found[#found + 1] = field
    end
  end
  return found
end

local function row(field)
  local number = redis.call('ZSCORE', order, field)
  local found = redis.call('HMGET', cells, 'n' .. field, 'o' .. field, 'v' .. field)
  return number and { field, whole(number), unpack(found) }
end

local function last(key)
  return tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2] or 0)
end

local verbs = { get = row }

function verbs.put(field, expected, origin, value, size, most_keys, most_bytes, is_run, receipt)
  local done = receipt ~= '' and redis.call('GET', receipt)
  local version, growth = count('n' .. field), size - count('s' .. field)
  if done then
    return { 'ok', tonumber(done) }
  elseif is_purged() then
    return { 'purged', 0 }
  elseif expected ~= '' and tonumber(expected) ~= version then
    return { 'conflict', version }
  elseif version == 0 and redis.call('ZCARD', order) >= tonumber(most_keys) then
    return { 'key_count', 0 }
  elseif growth > 0 and count('total') + growth > tonumber(most_bytes) then
    return { 'total_bytes', 0 }
  end
  local number = whole(math.max(now, last(written) + 1, last(order) + 1))
  redis.call('HSET', cells, 'v' .. field, value, 'n' .. field, version + 1, 's' .. field, size)
  redis.call('HSETNX', cells, 'o' .. field, origin)
  redis.call('HINCRBY', cells, 'total', whole(growth))
  redis.call('ZADD', order, number, field)
  redis.call('ZREMRANGEBYSCORE', written, '-inf', expired)
  redis.call('ZADD', written, number, scope .. field)
  keep_for(seconds, cells, order, written)
  if is_run == '1' then
    goes_with_session(seconds, cells, order)
  end
  if receipt ~= '' then
    redis.call('SET', receipt, version + 1)
    keep_for(seconds, receipt)
    goes_with_session(seconds, receipt)
  end
  return { 'ok', version + 1 }
end

function verbs.delete(field, expected)
  local version = count('n' .. field)
  if version > 0 and (expected == '' or tonumber(expected) == version) then
    remove(field)
  end
  return version
end

function verbs.origins(start)
  local found = {}
  for n, field in ipairs(fields(start, 0)) do
    found[n] = { field, redis.call('HGET', cells, 'o' .. field) }
  end
  return found
end

function verbs.totals(start)
  local found, bytes = fields(start, 0), 0
  for _, field in ipairs(found) do
    bytes = bytes + count('s' .. field)
  end
  return { #found, bytes }
end

function verbs.last()
  return whole(last(order))
end

function verbs.after(start, number)
  local rows, bytes = {}, 0
  for n, field in ipairs(fields(start, number)) do
    rows[n], bytes = row(field), bytes + count('s' .. field)
    if n == PAGE_VALUES or bytes >= PAGE_BYTES then
      break
    end
  end
  return rows
end

function verbs.written(after)
  return redis.call('ZRANGEBYSCORE', written, '(' .. after, '+inf', 'WITHSCORES', 'LIMIT', 0, PAGE_VALUES)
end

function verbs.clear()
  redis.call('UNLINK', cells, order)
end

function verbs.erase()
  redis.call('UNLINK', cells, order, written)
end

if redis.call('EXISTS', cells, order) == 1 then -- it is empty, or Valkey has evicted the other
  verbs.clear()
end
for _, field in ipairs(redis.call('ZRANGEBYSCORE', order, '-inf', expired)) do
  remove(field)
end
return verbs[verb](unpack(ARGV, 5))
