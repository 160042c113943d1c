"""An MCP server on stdio that sends what no SDK would: `say` answers with the JSON text that it is given.

Each argument is the JSON of one more tool to list.
"""

import json
import sys

SAY = {"name": "say", "inputSchema": {"type": "object"}}


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "odd", "version": "1"}}
        return '"result":' + json.dumps(about | {"protocolVersion": "2025-06-18"})
    if method == "tools/list":
        return '"result":' + json.dumps({"tools": [SAY, *map(json.loads, sys.argv[1:])]})
    if method == "tools/call":
        return '"result":' + params["arguments"]["result"]
    return '"error":{"code":-32601,"message":"Method not found"}'


def main():
    print("The odd server is running.", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            outcome = answer(request["method"], request.get("params"))
            reply = f'{{"jsonrpc":"2.0","id":{json.dumps(request["id"])},{outcome}}}\n'
            # Latin-1, so that a test can ask for bytes that are not UTF-8.
            sys.stdout.buffer.write(reply.encode("latin-1"))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
