"""The flags for KV offload and transfer. This imports little, since the front end calls it."""

import contextlib
import ipaddress
from typing import Annotated, Any

import msgspec
from vllm.config import KVTransferConfig, VllmConfig

from maxtext_vllm.adapters.vllm.config.host_flags import is_distributed
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import host

CONNECTOR = "MaxTextConnector"
_OFFLOAD = "maxtext_vllm.adapters.vllm.kv_transfer.offload"
_TRANSFER = "maxtext_vllm.adapters.vllm.kv_transfer.connector"
_LOOPBACK = "127.0.0.1"

type _Positive = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class TransferSettings(msgspec.Struct, forbid_unknown_fields=True):
    """`kv_connector_extra_config`."""

    host: str = _LOOPBACK
    buffer_gib: _Positive | None = None
    peers: tuple[str, ...] = (_LOOPBACK,)
    timeout_seconds: _Positive = 60

    @classmethod
    def of(cls, config: KVTransferConfig) -> "TransferSettings":
        try:
            return msgspec.convert(config.kv_connector_extra_config, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"kv_connector_extra_config is wrong: {error}. It takes "
                f"{', '.join(cls.__struct_fields__)}."
            ) from None


def is_peer(config: KVTransferConfig, address: str, port: int) -> bool:
    """Returns whether the operator has named this address and port. No name is looked up."""
    peers = [_peer(text, config.kv_port) for text in TransferSettings.of(config).peers]
    with contextlib.suppress(ValueError):
        ip = ipaddress.IPv4Address(address)
        return any(ip in network and port in ports for network, ports in peers)
    return False


def _peer(text: str, default_port: int) -> tuple[ipaddress.IPv4Network, range]:
    network, _, ports = text.partition(":")
    first, _, last = (ports or str(default_port)).partition("-")
    try:
        return ipaddress.IPv4Network(network), range(int(first), int(last or first) + 1)
    except ValueError:
        raise ConfigError(
            f"The peer {text!r} is not an IPv4 address or network. Write it as 10.0.0.5, "
            "10.0.0.5:14579, 10.0.0.0/24 or 10.0.0.0/24:14579-14582."
        ) from None


def offloaded_bytes(vllm_config: VllmConfig) -> int:
    return int((vllm_config.cache_config.kv_offloading_size or 0) * 2**30)


def choose_connector(vllm_config: VllmConfig) -> None:
    """Checks the flags, and names the module of our connector. vLLM may call this twice."""
    config = vllm_config.kv_transfer_config
    if vllm_config.cache_config.kv_offloading_size is not None:
        ours = config and config.kv_connector_module_path == _OFFLOAD
        _refuse("--kv-offloading-size", {"--kv-transfer-config": config and not ours})
        _check_offload(vllm_config)
        vllm_config.kv_transfer_config = config or KVTransferConfig(
            kv_connector_module_path=_OFFLOAD
        )
    elif config:
        _check_transfer(vllm_config, config)
        config.kv_connector_module_path = _TRANSFER
        config.kv_load_failure_policy = "recompute"


def _check_offload(vllm_config: VllmConfig) -> None:
    cache = vllm_config.cache_config
    conflicts = {
        "--no-enable-prefix-caching": not cache.enable_prefix_caching,
        f"--kv-offloading-backend {cache.kv_offloading_backend}": cache.kv_offloading_backend
        != "native",
    }
    _refuse("--kv-offloading-size", conflicts | _never(vllm_config))
    parallel = vllm_config.parallel_config
    room = host.memory()[0] * parallel.nnodes / parallel.data_parallel_size / 2**30
    if not 0 < cache.kv_offloading_size < room:
        raise ConfigError(
            f"--kv-offloading-size is in GiB. Keep it above 0, and below the {room:.1f} that an "
            "engine's hosts have."
        )


def _check_transfer(vllm_config: VllmConfig, config: KVTransferConfig) -> None:
    if config.kv_connector != CONNECTOR or config.kv_connector_module_path not in (None, _TRANSFER):
        raise ConfigError(
            f"maxtext-vllm does not implement --kv-transfer-config with {config.kv_connector}. Use "
            f"{CONNECTOR}, or --kv-offloading-size."
        )
    settings, given = TransferSettings.of(config), config.kv_connector_extra_config
    for text in settings.peers:
        _peer(text, config.kv_port)
    try:
        reachable = not ipaddress.IPv4Address(settings.host).is_unspecified
    except ValueError:
        reachable = False
    if not reachable or not 0 < config.kv_port < 2**16:
        raise ConfigError(
            f"Decode servers could not reach {settings.host}:{config.kv_port}. Give host an IPv4 "
            "address of this machine, and kv_port a port."
        )
    sends, drafts = config.is_kv_producer, vllm_config.speculative_config
    conflicts = {
        **{key: key in given and not sends for key in ("host", "buffer_gib")},
        "peers": "peers" in given and not config.is_kv_consumer,
        "enable_permute_local_kv": config.enable_permute_local_kv,
        "several hosts": is_distributed(vllm_config),
        "a draft model or head": drafts and drafts.method != "ngram",
        "--enable-sleep-mode": vllm_config.model_config.enable_sleep_mode,
        "--weight-transfer-config": vllm_config.weight_transfer_config,
        "--no-enable-chunked-prefill": not vllm_config.scheduler_config.enable_chunked_prefill,
    }
    _refuse(f"--kv-transfer-config as a {config.kv_role}", conflicts | _never(vllm_config))


def _never(vllm_config: VllmConfig) -> dict[str, Any]:
    return {
        "a pooling model": vllm_config.model_config.runner_type == "pooling",
        "--enable-return-routed-experts": vllm_config.aux_output_config.enabled,
    }


def _refuse(flag: str, conflicts: dict[str, Any]) -> None:
    for other, is_given in conflicts.items():
        if is_given:
            raise ConfigError(f"maxtext-vllm does not implement {flag} with {other}. Drop one.")
