# vLLM's image with fp8linear in it; docs/deploying.md shows how to run it. From the repository's root:
#
#     pip wheel --no-deps --wheel-dir dist .
#     docker build --file examples/Dockerfile --tag vllm-fp8linear dist
#
# This image has not been built. The tests run the steps after FROM as commands, beside the same vLLM from its wheel.

FROM vllm/vllm-openai:v0.36.0

COPY fp8linear-*.whl /opt/fp8linear/
RUN python3 -m pip install --no-cache-dir /opt/fp8linear/fp8linear-*.whl

# Group 0 may write, for the image's user without root. `doctor` fails the build on a vLLM that the flag refuses.
ENV FP8LINEAR_CACHE_DIR=/opt/fp8linear/cache
RUN mkdir -m 775 "$FP8LINEAR_CACHE_DIR" && fp8linear doctor

# The entry point is still vLLM's, so the image is stock until it is given --quantization fp8linear.
