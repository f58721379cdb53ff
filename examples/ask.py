"""Print a steered answer and, for each object that it mentions, the probability that it is absent.

Usage: python examples/ask.py IMAGE [QUESTION]
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

image_base64 = base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()
question = sys.argv[2] if len(sys.argv) > 2 else "Describe this image in detail."
client = OpenAI(
    base_url=os.environ.get("GROUNDSTEER_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("VLLM_API_KEY", "none"),
)
content = [
    {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{image_base64}"}},
    {"type": "text", "text": question},
]
choice = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": content}],
    max_tokens=96,
    temperature=0,
    extra_body={"steering": {"claims": True}},
).choices[0]

print(choice.message.content.strip())
if skip_reason := choice.steering.get("claims_skipped"):
    print(f"\nThe answer was not fully checked: {skip_reason}")
print("\nObjects mentioned, with the probability that each is absent from the image:")
for claim in choice.steering["claims"]:
    print(f"{claim['p_absent']:5.0%}  {claim['text']}")
