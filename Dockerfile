FROM vllm/vllm-openai:v0.36.0

COPY pyproject.toml README.md LICENSE /opt/groundsteer/
COPY steering_kernels /opt/groundsteer/steering_kernels
COPY calibration_artifacts /opt/groundsteer/calibration_artifacts
COPY server /opt/groundsteer/server
RUN uv pip install --system --no-cache /opt/groundsteer
RUN useradd --uid 10001 --home-dir /cache --no-create-home groundsteer \
    && install -d -o 10001 -g 10001 /cache

# Weights, compiled graphs and kernels all go under one volume.
ENV HOME=/cache HF_HOME=/cache/huggingface
USER 10001
WORKDIR /cache
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=8); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["groundsteer", "serve", "--host", "0.0.0.0"]
CMD []
