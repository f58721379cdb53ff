#!/bin/sh
# Describes an image with the server's default steering, which needs no `steering` field.
# Usage: sh examples/ask.sh IMAGE
set -eu
{
  printf '{"max_tokens": 64, "temperature": 0, "messages": [{"role": "user", "content": ['
  printf '{"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,'
  base64 < "$1" | tr -d '\n'
  printf '"}}, {"type": "text", "text": "Describe this image in detail."}]}]}'
} | curl -sS --fail-with-body "${GROUNDSTEER_URL:-http://127.0.0.1:8000/v1}/chat/completions" \
  -H 'Content-Type: application/json' -H "Authorization: Bearer ${VLLM_API_KEY:-none}" --data-binary @-
