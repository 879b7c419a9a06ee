-- Begins every script. Time is Valkey's, in microseconds, so the replicas' clocks need not agree.
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

-- Lua itself would write a number with 14 digits.
local function whole(number)
  return string.format('%.0f', number)
end

local function keep_for(seconds, ...)
  for _, key in ipairs({ ... }) do
    redis.call('PEXPIRE', key, whole(math.ceil(seconds * 1000)))
  end
end
