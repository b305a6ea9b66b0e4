"""A stand-in for a model, for the tutorial: python3 model.py --port 8001

It speaks OpenAI's chat completions, and its replies are scripted. It can only refund an order.
"""

import argparse
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOOK = """\
orders = list_orders()
print(orders)"""
REFUND = """\
order = next(o for o in orders if o["product"] == "{product}")
refund_order(order_id=order["id"], cents={cents})
send_email(text="Your {product} is refunded.")
final_answer("Refunded the {product}.")"""


def next_step(messages: list[dict[str, str]]) -> str:
    system, task = messages[0]["content"], messages[1]["content"]
    product = re.search(r"\b(mug|desk|lamp)\b", task)
    if not product:
        return 'final_answer("I am scripted, and can only refund a mug, a desk or a lamp.")'
    cents = 'order["cents"] // 2' if "refund half" in system.lower() else 'order["cents"]'
    steps = [LOOK, REFUND.format(product=product[1], cents=cents)]
    taken = sum(message["role"] == "assistant" for message in messages)
    return steps[taken] if taken < len(steps) else 'final_answer("Sorry, something went wrong.")'


class Model(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = f"```python\n{next_step(request['messages'])}\n```"
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        reply = json.dumps({"choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *args: object) -> None:
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8001)
    with ThreadingHTTPServer(("127.0.0.1", parser.parse_args().port), Model) as server:
        print(f"A scripted model is at http://127.0.0.1:{server.server_port}/v1", flush=True)
        server.serve_forever()
