"""`oracle pages`, from flags and from the config.json of each family of models."""

import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from oracle.cli.pages import pages
from oracle.declare import UsageError
from oracle.models.read import read_model
from oracle.tools.pages.plan import parse_bytes

LLAMA = {
    "hidden_size": 4096,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
LATENT = LLAMA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 61}
FLAGS = "--layers 2 --kv-heads 1 --head-size 64 --max-len 1000"


def run(arguments):
    app = typer.Typer()
    app.command()(pages)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def plan(arguments):
    return json.loads(run(f"{arguments} --json").stdout)


@pytest.fixture
def saved(tmp_path):
    def save(config):
        data = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config.json").write_bytes(data)
        return tmp_path / "config.json"

    return save


def test_a_config_gives_costs_and_what_fits(saved):
    result = plan(f"{saved(LLAMA)} --memory 40GiB")
    assert result["token_bytes"] == 2 * 32 * 8 * 128 * 2
    assert (result["layer_page_bytes"], result["page_bytes"]) == (2**16, 2**21)
    assert (result["seq_pages"], result["seq_bytes"]) == (8192, 16 * 2**30)
    assert result["budget"] == {
        "memory_bytes": 40 * 2**30,
        "pages": 20480,
        "tokens": 327680,
        "seqs": 2,
    }


def test_the_table_states_every_answer(saved):
    assert run(f"{saved(LLAMA).parent} --memory 70GiB").stdout.splitlines() == [
        "Cache             32 layers, 8 KV heads of 128, bfloat16, gpu",
        "Page size         16 tokens",
        "A page            2 MiB; 64 KiB in each layer",
        "A token           128 KiB",
        "A full sequence   16 GiB: 131,072 tokens in 8,192 pages",
        "Padding waste     0.0% of every page, by its layout",
        "                  0.0% of a full sequence, in its last page",
        "In 70 GiB         35,840 pages, 573,440 tokens, 4 full sequences",
        "TPU block table   does not fit: 2,097,152 of 131,072 entries for 256 sequences",
        "                  room for 16 sequences; 256 sequences would fit from a page size of 256",
        "int32 overflow    from page 131,072 in elements, K or V alone",
        "                  from page 65,536 in bytes, K or V alone",
        "                  from page 65,536 in elements, K and V together",
        "                  from page 32,768 in bytes, K and V together (reached)",
    ]


def test_flags_override_the_config(saved):
    cache = plan(f"{saved(LLAMA)} --max-len 4096 --dtype FP8 --page-size 64 --layers 3")["cache"]
    assert (cache["max_len"], cache["dtype"]) == (4096, "float8_e4m3fn")
    assert (cache["page_size"], cache["layers"], cache["kv_heads"]) == (64, 3, 8)


@pytest.mark.parametrize(("devices", "kv_heads"), [(1, 8), (4, 2), (16, 1)])
def test_devices_share_the_heads_down_to_one_each(saved, devices, kv_heads):
    assert plan(f"{saved(LLAMA)} --tensor-parallel {devices}")["cache"]["kv_heads"] == kv_heads


def test_latent_attention_caches_one_row_on_every_device(saved):
    assert plan(f"{saved(LATENT)} --tensor-parallel 8")["token_bytes"] == 61 * 576 * 2
    assert plan("--layers 61 --latent-size 576 --max-len 9")["token_bytes"] == 61 * 576 * 2
    assert plan(f"{saved(LATENT)} --head-size 192")["token_bytes"] == 61 * 2 * 32 * 192 * 2


def test_a_tpu_pads_lanes_and_heads():
    result = plan(f"{FLAGS} --backend tpu --dtype fp8")
    assert result["cache"]["page_size"] == 64
    assert result["layer_page_bytes"] == 64 * 4 * 128
    assert result["layout_waste"] == 0.75
    assert result["last_page_waste"] == pytest.approx(24 / 1024)


def test_openvino_keeps_a_scale_and_zero_point_in_each_uint8_head():
    result = plan(f"{FLAGS} --backend openvino --dtype u8")
    assert result["layer_page_bytes"] == 2 * 32 * 72
    assert result["int32_overflow"][0]["first_page"] == 2**31 // (32 * 72)


@pytest.mark.parametrize(("seqs", "fits"), [(2080, True), (2081, False), (2**17 + 1, False)])
def test_the_tpu_table_fits_up_to_the_stated_sequences(seqs, fits):
    table = plan(f"{FLAGS} --max-seqs {seqs}")["tpu_table"]
    assert (table["fits"], table["max_seqs"]) == (fits, 2080)


def test_the_overflowing_page_is_the_first_with_an_offset_past_int32():
    flags, stride = "--layers 1 --kv-heads 3 --head-size 80 --max-len 9", 16 * 3 * 80
    page = plan(flags)["int32_overflow"][0]["first_page"]
    assert page * stride - 1 < 2**31 <= (page + 1) * stride - 1
    for pool, reached in (page, False), (page + 1, True):
        assert (
            plan(f"{flags} --memory {pool * stride * 4}")["int32_overflow"][0]["reached"] is reached
        )


@pytest.mark.parametrize(
    ("config", "layers_heads_size"),
    [
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, (12, 12, 64)),
        ({"n_layer": 40, "n_head": 48, "n_embd": 6144, "multi_query": True}, (40, 1, 128)),
        (LLAMA | {"multi_query": True}, (32, 1, 128)),
        (LLAMA | {"multi_query": True, "new_decoder_architecture": True}, (32, 8, 128)),
        (LLAMA | {"multi_query_attention": True, "multi_query_group_num": 2}, (32, 2, 128)),
        (
            {"n_layers": 4, "n_heads": 6, "d_model": 96, "attn_config": {"kv_n_heads": 2}},
            (4, 2, 16),
        ),
        (LLAMA | {"attn_config": {"attn_type": "multiquery_attention"}}, (32, 1, 128)),
        (LLAMA | {"head_dim": 64}, (32, 8, 64)),
        (LLAMA | {"head_dim": None, "num_key_value_heads": None}, (32, 32, 128)),
        (LLAMA | {"num_hidden_layers": "32", "hidden_size": 4096.0}, (32, 8, 128)),
        (LLAMA | {"layer_types": ["linear_attention", "full_attention"] * 16}, (16, 8, 128)),
        (LLAMA | {"full_attention_interval": 4}, (8, 8, 128)),
        ({"num_hidden_layers": 2, "text_config": LLAMA}, (32, 8, 128)),
        ({"thinker_config": {"text_config": LLAMA}}, (32, 8, 128)),
    ],
)
def test_each_family_names_the_sizes_its_own_way(saved, config, layers_heads_size):
    cache = plan(f"{saved(config)} --max-len 9")["cache"]
    assert (cache["layers"], cache["kv_heads"], cache["head_size"]) == layers_heads_size


def test_a_nested_config_takes_the_outer_dtype(saved):
    assert read_model(saved({"dtype": "float16", "text_config": {}})).dtype == "float16"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_reads_the_same(saved, encoding):
    text = json.dumps(LLAMA | {"author": "Zoë"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert read_model(saved(text.encode(encoding))) == read_model(saved(LLAMA))


def test_what_is_not_modelled_is_said(saved):
    windowed = LLAMA | {"sliding_window": 4096}
    assert "Note              sliding_window: " in run(str(saved(windowed))).stdout
    assert not plan(saved(windowed | {"use_sliding_window": False}))["notes"]


def test_values_are_counted_at_their_own_size(saved):
    result = plan(saved(LLAMA | {"v_head_dim": 64}))
    assert result["token_bytes"] == 32 * 8 * (128 + 64) * 2
    first_pages = [each["first_page"] for each in result["int32_overflow"]]
    assert first_pages == [2**31 // (16 * 8 * lanes) for lanes in (128, 256, 192, 384)]


@pytest.mark.parametrize(
    ("flags", "head_bytes"),
    [
        ("--dtype fp8", 64),
        ("--dtype fp8 --scales head", 64),
        ("--dtype int8 --scales token", 64 + 4),
        ("--dtype int4", 32 + 4),
        ("--dtype nvfp4", 32 + 4),
        ("--dtype nvfp4 --head-size 128", 64 + 8),
    ],
)
def test_scales_are_counted(flags, head_bytes):
    assert plan(f"{FLAGS} {flags}")["token_bytes"] == 2 * 2 * head_bytes


@pytest.mark.parametrize(
    ("text", "count"),
    [("4096", 4096), ("7 B", 7), ("1.5GB", 1_500_000_000), (" 40 gib", 40 * 2**30), ("0", 0)],
)
def test_memory_is_read_with_its_unit(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give --layers, --kv-heads, --head-size, --max-len"),
        ("missing/config.json", "cannot read missing/config.json"),
        (f"{FLAGS} --memory 40G", "--memory must be like 40GiB"),
        (f"{FLAGS} --memory 1,5GB", "--memory must be like 40GiB"),
        (f"{FLAGS} --dtype [bold]", r"'\[bold\]' is not known. Give --dtype"),
        (f"{FLAGS} --backend npu", "--backend must be one of gpu, tpu, openvino"),
        (f"{FLAGS} --backend openvino --dtype fp8", "only to --dtype uint8"),
        (f"{FLAGS} --kv-heads 8 --tensor-parallel 3", "--tensor-parallel must divide"),
        (f"{FLAGS} --scales token", "--scales goes with"),
        (f"{FLAGS} --dtype fp8 --scales row", "unknown --scales"),
        (f"{FLAGS} --dtype ds_656", "only a latent row of 576"),
        (f"{FLAGS} --dtype nvfp4 --backend tpu", "only under --backend gpu"),
        (f"{FLAGS} --state-dtype int8", "unknown --state-dtype"),
        (f"{FLAGS} --latent-size 576", "either --latent-size"),
        ("--layers 1 --latent-size 576 --max-len 9 --backend tpu", "no layout for latent"),
    ],
)
def test_bad_flags_are_refused_with_a_remedy(arguments, message):
    with pytest.raises(UsageError, match=message):
        run(arguments)


def test_a_count_below_one_is_a_usage_error():
    assert run(f"{FLAGS} --page-size 0").exit_code == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,}', "not valid JSON .*line 1"),
        (b"[" * 10**5, "not valid JSON"),
        (LLAMA | {"global_head_dim": 512}, "global_head_dim is not understood"),
        ([LLAMA], "one JSON object"),
        (LLAMA | {"num_key_value_heads": [8, 4]}, "config.json: num_key_value_heads must be"),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers must be a positive"),
        (LLAMA | {"hidden_size": True}, "hidden_size must be a positive"),
        (LLAMA | {"hidden_size": 4097}, "Give --head-size,"),
    ],
    ids=range(9),
)
def test_a_bad_config_is_refused_with_its_cause(saved, config, message):
    with pytest.raises(UsageError, match=message):
        run(str(saved(config)))


def test_importing_the_command_imports_no_torch():
    code = "import sys, oracle.cli.pages; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
