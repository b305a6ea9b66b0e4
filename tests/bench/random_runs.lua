-- For wrk: asks for runs at random, among ids that are a prefix and a number below a count.
local before, after, count

function init(args)
    before, after = wrk.format("GET", "/v1/runs/" .. args[1] .. "@"):match("(.-)@(.*)")
    count = tonumber(args[2])
end

function request()
    return before .. string.format("%07d", math.random(count) - 1) .. after
end

function done(summary, latency)
    local errors = summary.errors
    print(string.format("%f %f %d", summary.requests / summary.duration * 1e6,
        latency:percentile(99) / 1000,
        errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
