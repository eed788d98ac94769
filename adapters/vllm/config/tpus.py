"""Which of a host's TPU chips a replica takes. libtpu reads that once, when JAX starts."""

import logging
import os

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import host
from maxtext_vllm.utils.integers import cdiv

logger = logging.getLogger(__name__)

_VISIBLE = "TPU_VISIBLE_CHIPS"
_FIRST_PORT = 8476  # libtpu's own.


def select_chips(replica: int, devices: int) -> None:
    """Gives this host's `replica`-th engine whole chips, as a slice of its own.

    A process otherwise locks every chip of the host, and the other replicas could not start.
    """
    present = host.tpu_chips()
    listed = os.environ.get(_VISIBLE)
    visible = listed.split(",") if listed else list(map(str, range(present.total)))
    count = cdiv(devices, present.devices_each)
    chips = visible[replica * count : (replica + 1) * count]
    if len(chips) < count:
        raise ConfigError(
            f"{replica + 1} replicas of {count} TPU chip(s) each do not fit the {len(visible)} "
            "that this host shows. Lower --data-parallel-size or --tensor-parallel-size."
        )
    port = _FIRST_PORT + int(chips[0])
    os.environ.update(
        {_VISIBLE: ",".join(chips)},
        TPU_CHIPS_PER_PROCESS_BOUNDS=f"1,{count},1",
        TPU_PROCESS_BOUNDS="1,1,1",
        TPU_PROCESS_PORT=str(port),
        TPU_PROCESS_ADDRESSES=f"localhost:{port}",
        CLOUD_TPU_TASK_ID="0",
    )
    logger.info("This replica has TPU chip(s) %s.", ", ".join(chips))
