import pytest

from maxtext_vllm import initialize
from maxtext_vllm.config import Config, maxtext_keys
from maxtext_vllm.errors import ConfigError


def test_later_settings_win(tmp_path):
    (tmp_path / "parent.yaml").write_text(
        "base_config: base.yml\nprompt: a\ndtype: float32\nmax_target_length: 1"
    )
    (tmp_path / "run.yml").write_bytes(
        b"\xef\xbb\xbfbase_config: parent.yaml\r\nprompt: b\r\nrope_max_timescale: 1e6"
    )
    config = initialize(
        ["prog", tmp_path / "run.yml", "max_target_length=2", "use_chat_template=True"],
        dtype="bfloat16",
    )
    assert (config.prompt, config.max_target_length, config.dtype) == ("b", 2, "bfloat16")
    assert config.use_chat_template is True
    assert config.architecture == {"rope_max_timescale": 1e6}


def test_keys_that_cannot_matter_are_accepted():
    keys = [
        "log_config=false",
        "prefuse_moe_weights=true",
        "scan_layers=true",
        "quantization=",
        "capacity_factor=-1.0",
    ]
    config = initialize(["prog", *keys], lora={"enable_lora": False, "lora_rank": 0})
    assert config.model_dump() == Config().model_dump()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("load_parameter_path=x", "Did you mean 'load_parameters_path'"),
        ("max_target_length=many", "max_target_length='many'"),
        ("decode_sampling_temperature=nan", "decode_sampling_temperature"),
        ("dtype=int4", "dtype='int4'"),
        ("use_audio=true", "use_audio.*not implemented"),
        ("capacity_factor=1.0", "capacity_factor.*not implemented"),
        ("lora.enable_lora=true", "enable_lora.*not implemented"),
        ("prompt", "key=value"),
        ("absent.yml", "Cannot read"),
    ],
)
def test_bad_settings_are_named(argument, message):
    with pytest.raises(ConfigError, match=message):
        initialize(["prog", argument])


def test_a_token_is_never_shown():
    config = initialize(["prog", "hf_access_token=hf_secret"])
    assert config.token == "hf_secret"
    assert "hf_secret" not in f"{config} {config!r} {config.model_dump()}"


def test_each_key_has_one_meaning():
    groups = [
        Config.model_fields,
        maxtext_keys.ARCHITECTURE,
        maxtext_keys.FIXED,
        maxtext_keys.inert(),
    ]
    assert sum(map(len, groups)) == len(set().union(*groups))


def test_a_maxtext_program_can_read_back_keys_that_are_not_ours():
    config = initialize(["x", "add_bos=False", "steps=3", "run_name=Run", "base_emb_dim=8"])
    assert (config.add_bos, config.steps, config.run_name, config.base_emb_dim) == (
        False,
        3,
        "Run",
        8,
    )
    assert (config.load_full_state_path, config.use_audio) == ("", False)
    assert not hasattr(config, "learning_rate")
