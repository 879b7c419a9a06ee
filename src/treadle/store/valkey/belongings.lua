-- For scripts that store what goes with a session, and begin their keys and arguments with those
-- of a Home: the list of sessions, the set of the session's keys, the mark of its purge; its entry
-- in the list. That is empty for no session.
local sessions, belongings, purge_mark, entry = KEYS[1], KEYS[2], KEYS[3], ARGV[1]

local function is_purged()
  return entry ~= '' and redis.call('EXISTS', purge_mark) == 1
end

local function keep_at_least(seconds, key)
  if redis.call('PTTL', key) < seconds * 1000 then
    keep_for(seconds, key)
  end
end

local function goes_with_session(seconds, ...)
  if entry ~= '' then
    redis.call('SADD', belongings, ...)
    redis.call('ZADD', sessions, 'GT', whole(now + seconds * 1000000), entry)
    keep_at_least(tonumber(seconds), belongings)
    keep_at_least(tonumber(seconds), sessions)
  end
end
