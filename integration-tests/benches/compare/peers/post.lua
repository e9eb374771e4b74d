-- For wrk: a 1 KiB POST with a new event id each time.
local body = '{"data":"' .. string.rep("x", 1013) .. '"}'
local head, count = nil, 0

function init(args)
  head = "POST " .. wrk.path .. " HTTP/1.1\r\nHost: " .. wrk.headers["Host"]
    .. "\r\nContent-Type: application/json\r\nContent-Length: " .. #body .. "\r\nX-Event-Id: " .. args[1]
end

function request()
  count = count + 1
  return head .. count .. "\r\n\r\n" .. body
end
