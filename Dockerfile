# An image that serves one model. docs/containers.md is its manual, and tests/builds/test_container.py runs its steps.
#
#   docker build --build-arg MODEL=cross-encoder/ms-marco-MiniLM-L6-v2 -t reranker .
#   docker run -p 127.0.0.1:8080:8080 reranker

# This stage has the compilers and PyTorch. None of that reaches the image.
FROM python:3.11 AS compile
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/octavo/source/constraints.txt
WORKDIR /opt/octavo/source
COPY constraints.txt ./
COPY scripts scripts
RUN python -m venv /opt/octavo/tools && /opt/octavo/tools/bin/python scripts/install_torch.py --no-compile
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY native native
COPY src src
RUN /opt/octavo/tools/bin/pip wheel --no-deps --wheel-dir /opt/octavo/wheel .
RUN wheel=$(echo /opt/octavo/wheel/*.whl) \
    && /opt/octavo/tools/bin/pip install --no-compile "$wheel[torch]" \
    && python -m venv --without-pip /opt/octavo/venv \
    && /opt/octavo/tools/bin/pip --python /opt/octavo/venv/bin/python install "$wheel[serve]"
ARG MODEL=sentence-transformers/all-MiniLM-L6-v2
ARG RECIPE=int8
RUN mkdir /opt/octavo/models \
    && /opt/octavo/tools/bin/octavo compile "$MODEL" --recipe "$RECIPE" -o "/opt/octavo/models/${MODEL##*/}.octavo"

FROM python:3.11-slim AS run
COPY --from=compile /opt/octavo/venv /opt/octavo/venv
COPY --from=compile /opt/octavo/models /opt/octavo/models
# The weight cache goes where this user can write. With a read-only root, weights are held in memory instead.
ENV PATH=/opt/octavo/venv/bin:$PATH PORT=8080 OCTAVO_CACHE=/tmp/octavo
USER 65532:65532
EXPOSE 8080
HEALTHCHECK --start-period=60s --timeout=10s \
    CMD no_proxy=127.0.0.1 python -c "import urllib.request; urllib.request.urlopen('http://127.0.0.1:$PORT/health')" || exit 1
# `exec` makes the server the first process, so that `docker stop` reaches it.
ENTRYPOINT ["sh", "-c", "exec octavo serve /opt/octavo/models/*.octavo --host 0.0.0.0 --port \"$PORT\" \"$@\"", "octavo"]
