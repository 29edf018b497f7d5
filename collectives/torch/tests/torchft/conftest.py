"""torchft sends telemetry only if asked to, and a user's own settings must not ask."""

import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TORCHFT_USE_OTEL="false")
