// Formats the steered request as a runnable snippet. The snippet reads the API key from the environment, and
// the image from `image.fileName` or `image.sourceUrl`. An image with neither is embedded.

const quoteShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const getUrlPrefix = ({ dataUrl }) => dataUrl.slice(0, dataUrl.indexOf(",") + 1);

function formatPythonLiteral(value) {
  if (value === null) return "None";
  if (Array.isArray(value)) return `[${value.map(formatPythonLiteral).join(", ")}]`;
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, item]) => `${formatPythonLiteral(key)}: ${formatPythonLiteral(item)}`).join(", ")}}`;
}

function formatShellBody(buildBody, image) {
  if (!image.fileName && !image.sourceUrl) return `printf %s ${quoteShell(JSON.stringify(buildBody(image.dataUrl)))}`;
  const json = JSON.stringify(buildBody(getUrlPrefix(image)));
  const dataIndex = json.indexOf(";base64,", json.indexOf('"image_url"')) + ";base64,".length;
  const encodeCommand = image.fileName ? `base64 < ${quoteShell(image.fileName)}` : `curl -fsS ${quoteShell(image.sourceUrl)} | base64`;
  return `{ printf %s ${quoteShell(json.slice(0, dataIndex))}\n  ${encodeCommand} | tr -d '\\n'\n  printf %s ${quoteShell(json.slice(dataIndex))}; }`;
}

export function formatCurlSnippet(baseUrl, buildBody, image) {
  // Piped, because an image is too long for a command-line argument.
  return `${formatShellBody(buildBody, image)} |
curl -sS ${quoteShell(`${baseUrl}/chat/completions`)} -H 'Content-Type: application/json' \\
  -H "Authorization: Bearer $VLLM_API_KEY" --data-binary @-
`;
}

function formatPythonImageUrl(image) {
  if (!image.fileName && !image.sourceUrl) return formatPythonLiteral(image.dataUrl);
  const fileExpression = image.fileName ? `open(${formatPythonLiteral(image.fileName)}, "rb")` : `urllib.request.urlopen(${formatPythonLiteral(image.sourceUrl)})`;
  return `${formatPythonLiteral(getUrlPrefix(image))} + base64.b64encode(${fileExpression}.read()).decode()`;
}

export function formatPythonSnippet(baseUrl, buildBody, image) {
  const { model, messages, steering, max_tokens, response_format } = buildBody(null);
  const modules = [(image.fileName || image.sourceUrl) && "base64", "os", image.sourceUrl && "urllib.request"];
  return `import ${modules.filter(Boolean).join(", ")}
from openai import OpenAI

client = OpenAI(base_url=${formatPythonLiteral(baseUrl)}, api_key=os.environ.get("VLLM_API_KEY", "none"))
image_url = ${formatPythonImageUrl(image)}
completion = client.chat.completions.create(
    model=${formatPythonLiteral(model)},
    messages=[{"role": "user", "content": [
        {"type": "image_url", "image_url": {"url": image_url}},
        {"type": "text", "text": ${formatPythonLiteral(messages[0].content[0].text)}},
    ]}],
    temperature=0,
    max_tokens=${max_tokens},${response_format ? `\n    response_format=${formatPythonLiteral(response_format)},` : ""}
    extra_body=${formatPythonLiteral({ steering })},
)
print(completion.choices[0].message.content)
print(completion.choices[0].steering)
`;
}
