-- Sends the requests listed in a file, in turn. Each line is a path, with a tab and a body for a POST.
-- A second argument above 0 spreads them over that many client addresses.
local requests, turn = {}, 0

function init(args)
  for line in io.lines(args[1]) do
    local path, body = line:match("([^\t]+)\t?(.*)")
    local post = body ~= ""
    requests[#requests + 1] = wrk.format(post and "POST" or "GET", path, nil, post and body or nil)
  end
  local plain = requests
  if tonumber(args[2]) > 0 then
    requests = {}
    for n = 1, tonumber(args[2]) do
      local header = string.format("\r\nX-Forwarded-For: 198.18.%d.%d\r\n", n / 256, n % 256)
      requests[n] = plain[n % #plain + 1]:gsub("\r\n", header, 1)
    end
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary)
  local errors = summary.errors
  local broken = errors.connect + errors.read + errors.write + errors.timeout
  print(string.format("result %d %d %d %d", summary.requests, errors.status, broken, summary.duration))
end
