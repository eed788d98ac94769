"""Switches that keep the TPU stack, vLLM and Ray from asking a cloud about the machine."""

import os

SWITCHES = {
    "DECOUPLE_GCLOUD": "TRUE",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TPU_ACCELERATOR_TYPE": "cpu",
    "TPU_NAME": "local",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_ID": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def apply():
    """Call before importing any of them."""
    for name, value in SWITCHES.items():
        os.environ.setdefault(name, value)
