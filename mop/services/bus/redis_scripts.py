"""What must happen in Redis at one stroke, in Lua."""

# A replica takes PUBLISH, but tells only its own subscribers. It does refuse to delete a key.
PUBLISH = """
local tried = redis.pcall('DEL', KEYS[1])
if type(tried) == 'table' and not (tried.err:find('MISCONF') or tried.err:find('NOREPLICAS')) then
    return tried
end
return redis.call('PUBLISH', ARGV[1], ARGV[2])"""
# The owner makes a claim safe to repeat when its reply was lost.
CLAIM = """
local slot, owner, before = unpack(redis.call('HMGET', KEYS[1], 'slot', 'owner', 'before'))
if slot == ARGV[1] and owner == ARGV[2] then return before end
if tonumber(slot or 0) < tonumber(ARGV[1]) then
    redis.call('HSET', KEYS[1], 'slot', ARGV[1], 'owner', ARGV[2], 'before', slot or 0)
end
return slot or 0"""
GIVE_BACK = """
local slot, owner, before = unpack(redis.call('HMGET', KEYS[1], 'slot', 'owner', 'before'))
if slot == ARGV[1] and owner == ARGV[2] then redis.call('HSET', KEYS[1], 'slot', before, 'owner', '') end"""
# Leases run on Redis's clock, which is the one that all instances have in common.
LEASE = """
local settled, slot, owner, ends = unpack(redis.call('HMGET', KEYS[1], 'settled', 'slot', 'owner', 'ends'))
local time, wanted = redis.call('TIME'), tonumber(ARGV[2])
local now = time[1] * 1000 + math.floor(time[2] / 1000)
settled, slot = tonumber(settled or 0), tonumber(slot or 0)
if settled >= wanted then return {settled, 0} end
if slot > settled then
    if owner ~= ARGV[1] and tonumber(ends or 0) > now then return {settled, 0} end
    wanted = math.min(wanted, slot)
end
redis.call('HSET', KEYS[1], 'slot', wanted, 'owner', ARGV[1], 'ends', now + ARGV[3])
return {settled, wanted}"""
END_LEASE = """
if redis.call('HGET', KEYS[1], 'owner') == ARGV[1] then redis.call('HSET', KEYS[1], 'ends', 0) end"""
SETTLE = """
if tonumber(redis.call('HGET', KEYS[1], 'settled') or 0) < tonumber(ARGV[2]) then
    redis.call('HSET', KEYS[1], 'settled', ARGV[2])
end"""
SWAP = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], unpack(ARGV, 2))
return 1"""
# Of two encoded integers, while Lua's floats hold them exactly. Otherwise it does nothing, and gives nil.
ADD = """
local head, sum = ARGV[1]:sub(1, 2), 0
for _, term in ipairs({ARGV[1], redis.call('GET', KEYS[1]) or nil}) do
    if #term ~= 10 or term:sub(1, 2) ~= head then return nil end
    local high, low = struct.unpack('>i4I4', term, 3)
    if math.abs(high) >= 2^19 then return nil end
    sum = sum + high * 2^32 + low
end
local new = head .. struct.pack('>i4I4', math.floor(sum / 2^32), sum % 2^32)
redis.call('SET', KEYS[1], new, 'KEEPTTL')
return new"""
