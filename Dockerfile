# Upstream's image with the stack applied. SGLANG must be a release in patches/releases.toml.
ARG SGLANG=0.5.17
FROM lmsysorg/sglang:v${SGLANG}

COPY . /opt/sglang-scale-seq
RUN python3 -m pip install --no-cache-dir /opt/sglang-scale-seq && scale-seq apply

EXPOSE 30000
ENTRYPOINT ["python3", "-m", "sglang.launch_server", "--host", "0.0.0.0", "--port", "30000"]
