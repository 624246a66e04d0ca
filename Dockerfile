# Before 26.09, the Python backend can crash at shutdown if a model has metrics, as ours do.
FROM nvcr.io/nvidia/tritonserver:26.09-py3

RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# The Python backend takes the environment of the first python3 on PATH.
RUN python3 -m venv /opt/moe
ENV PATH=/opt/moe/bin:$PATH
# The image puts DALI and its own copies of common packages there, which would come before ours.
ENV PYTHONPATH=

COPY . /src
# Not the `server` extra: that is for machines with no tritonserver of their own.
RUN pip install --no-cache-dir --constraint /src/requirements.txt /src fastapi uvicorn

ENV HF_HOME=/data/hub XDG_CACHE_HOME=/data/cache
EXPOSE 8000 8001 8002
ENTRYPOINT ["moe-serve", "--host", "0.0.0.0", "--triton-log", "-"]
CMD ["--model", "ibm-granite/granite-3.1-1b-a400m-instruct"]
