"""Caches with more than one scale: their formats, bad input, and the tools on each of them."""

import dataclasses

import ml_dtypes
import pytest
import torch

import oracle
from oracle.core import registry
from oracle.core.expectations import judge
from oracle.core.paged.formats import ROWS, format_of
from oracle.core.paged.formats.by_token import ByToken
from oracle.core.stream import Stream
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.reference import dynamic_scales, four_bits
from oracle.tools import zoo
from oracle.tools.zoo import quantised
from tests import test_every_op as tools
from tests.support import first_violation, plan_of
from tests.traffic.helping import attention_call, bench_of, idle, normal
from tests.traffic.test_inputs import judged
from tests.traffic.test_inputs import plan_of as plan_on

E4M3, SIGNS = torch.float8_e4m3fn, tuple(Stream("signs").signs(96).int().tolist())
TOKEN = "k_scale_cache v_scale_cache"
HEAD = "k_head_scales v_head_scales"
BLOCK = "k_block_scales v_block_scales"
OURS = [x for x in zoo.ENTRIES.values() if x.plain.body.__module__ == quantised.__name__]
HONEST = [each.name for each in OURS if not each.kind]


def rows(lanes, heads=2):
    sizes = 2.0 ** torch.arange(-24, 12)[:, None, None]
    x = Stream("rows").normal(len(sizes), heads, lanes) * sizes
    return torch.cat([x, 0 * x[:1], x.abs(), x.sign()]).bfloat16()


def by_token(dtype):
    codes, scales = dynamic_scales.quantise_per_token(x := rows(96), dtype)
    return x, [codes, scales[..., None]], codes.double() * scales[..., None]


def int4(signs):
    signs, x = signs and torch.tensor(signs), rows(96)
    codes, scales = four_bits.to_int4(x if signs is None else four_bits.rotate(x, signs))
    real = four_bits.from_int4(codes, scales)
    return x, [codes, scales[..., None]], real if signs is None else four_bits.unrotate(real, signs)


def nvfp4():
    parts = four_bits.to_nvfp4(x := rows(96), 0.375)
    return x, parts, four_bits.from_nvfp4(*parts)


def ds_656():
    packed = dynamic_scales.to_mla_fp8(x := rows(576, 1))
    return x, packed.split([512, 16, 128], 2), dynamic_scales.from_mla_fp8(packed)


def microscaled(coded, block):
    x = rows(512, 1)
    parts = dynamic_scales.to_microscaled(x[..., :coded], block)
    real = torch.cat([dynamic_scales.from_microscaled(*parts), x[..., coded:]], 2)
    return x, [*parts, x[..., coded:]][: 2 + (coded < 512)], real


WRITTEN = {
    "int8": (format_of("int8", token_scales=True), lambda: by_token(torch.int8)),
    "e4m3": (format_of("float8_e4m3fn", token_scales=True), lambda: by_token(E4M3)),
    "int4": (format_of("int4"), lambda: int4(None)),
    "rotated": (format_of("int4", signs=SIGNS), lambda: int4(SIGNS)),
    "nvfp4": (format_of("nvfp4", 0.375), nvfp4),
    "ds_656": (ROWS["ds_656"], ds_656),
    "ds_584": (ROWS["ds_584"], lambda: microscaled(448, 64)),
    "ds_528": (ROWS["ds_528"], lambda: microscaled(512, 32)),
}


@pytest.mark.parametrize(("stored", "write"), WRITTEN.values(), ids=WRITTEN)
def test_a_format_reads_and_accepts_what_the_reference_writes(stored, write):
    x, parts, real = write()
    torch.testing.assert_close(stored.decode(parts), real, rtol=0, atol=0)
    outputs = {f"x{name}": part for name, part in zip(stored.parts, parts, strict=False)}
    assert judge(stored.expectations("x", x), outputs).informative
    for name, part in outputs.items():
        with pytest.raises(Violation, match=rf"{name}\["):
            judge(stored.expectations("x", x), outputs | {name: part.roll(1, 0)})


@pytest.mark.parametrize(("stored", "write"), WRITTEN.values(), ids=WRITTEN)
def test_the_values_that_attention_is_judged_on_are_exactly_those_in_its_cache(stored, write):
    values = stored.rounded(write()[0].float())
    assert torch.equal(stored.decode(stored.encode(values)), values.double())


def test_e2m1_is_that_of_ml_dtypes():
    x = torch.arange(-512, 512) / 64
    theirs = torch.from_numpy(x.numpy().astype(ml_dtypes.float4_e2m1fn).view("u1"))
    assert torch.equal(four_bits.unpack_nibbles(four_bits.to_e2m1(x)), theirs)
    values = torch.from_numpy(theirs.numpy().view(ml_dtypes.float4_e2m1fn).astype("f4"))
    assert torch.equal(four_bits.from_e2m1(four_bits.pack_nibbles(theirs)), values)


@pytest.mark.parametrize("name", HONEST)
def test_verify_capture_and_scripts_take_each_format(name, tmp_path, monkeypatch):
    kernel = getattr(zoo, name)
    op, case = tools.telling_case(kernel)
    told = {"cache_dtype": case.cache_dtype} if "4over6" in name else {}
    tools.check_verify(kernel, op, case, **told)
    tools.check_replay(kernel, case, tmp_path)
    tools.check_script(kernel, op, case, monkeypatch)


@pytest.mark.parametrize("name", ["head_scales", "token_scales", "nvfp4", "rotated"])
def test_recorded_values_of_a_plain_cache_are_quantised_for_the_kernel(name, tmp_path):
    with oracle.capture(tmp_path):
        idle("paged_attention", " ".join(attention_call()))(**attention_call())
    benches = judged(plan_on(getattr(zoo, f"{name}_attention"), tmp_path), 5)
    assert any(bench.score.informative for bench in benches)


@pytest.mark.parametrize("form", ["head", "token"])
def test_attention_after_its_own_write_takes_8_bit_scales(form):
    def write_and_attend(s):
        quantised.cache_write(s)
        return quantised.attend(s)

    plain = quantised.READS[form].but("key value slots")
    plain = dataclasses.replace(plain, op="write_attention", body=write_and_attend)
    declared = oracle.kernel(plain.op, **plain.options)
    assert first_violation(declared(plain.function({})), 25) is None
    rolled = plain.function({"new_codes": lambda s: s.new_codes.roll(1, 2)})
    assert "stored_key[" in first_violation(declared(rolled), 25).facts


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_row_that_attention_writes_itself_gets_a_power_of_two_as_its_scale(dtype):
    stored = ByToken(dtype=dtype, bits=1)
    rows = stored.rounded(torch.randn(200, 2, 32, generator=torch.Generator().manual_seed(0)))
    assert (rows.abs().amax(-1) / stored.code.top).frexp().mantissa.eq(0.5).all()


@pytest.mark.parametrize("name", ["token_scales_attention", "nvfp4_attention", "ds_656_attention"])
def test_the_scales_of_unused_slots_are_nan_unless_that_is_waived(name):
    kernel = getattr(zoo, name)
    case = next(x for x in map(plan_of(kernel).case, range(40)) if not x.huge)
    for fill, poisoned in (("nan", True), ("large", False)):
        arguments = oracle.strategies.arguments(kernel, case.but(unused=fill, window=None))
        scales = arguments.get("v_scale_cache", arguments.get("v_block_scales"))
        if scales is None:
            scales = arguments["kv_cache"][..., 512:528].view(torch.float32)
        assert scales.float().isnan().any() == poisoned


def test_a_write_that_touches_another_slots_scale_is_a_stray_write():
    plain = quantised.WRITES["token"]
    function = plain.function({"done": lambda s: s.v_scale_cache[-1].zero_()})
    violation = first_violation(oracle.kernel(plain.op, **plain.options)(function), 5)
    assert "(V scales: page" in violation.facts


def test_block_scales_follow_the_layout_and_a_narrow_v():
    options = {"cache_dtypes": "nvfp4", "layout": "hnd", "head_sizes": 192, "value_sizes": 128}
    kernel = idle("cache_write", f"key value k_cache v_cache slots {BLOCK}", **options)
    case = plan_of(kernel).case(0)
    arguments = oracle.strategies.arguments(kernel, case)
    found = {name: (x.shape[1:], x.dtype) for name, x in arguments.items() if name[1] == "_"}
    sizes = {"k_cache": 96, "v_cache": 64, "k_block_scales": 12, "v_block_scales": 8}
    dtypes = {name: E4M3 if "scales" in name else torch.uint8 for name in sizes}
    assert found == {x: ((case.kv_heads, case.page_size, n), dtypes[x]) for x, n in sizes.items()}
    with pytest.raises(Violation, match="stored_key_scales"):
        bench_of(op := registry.bind(declaration(kernel))).call(op.build(case))


READ, WRITE = "q k_cache v_cache", "key value k_cache v_cache slots"


@pytest.mark.parametrize(
    ("op", "wants", "options", "words"),
    [
        ("cache_write", f"{WRITE} k_scale_cache", {"cache_dtypes": "int8"}, "take both"),
        ("cache_write", f"{WRITE} {TOKEN}", {}, "`cache_dtypes` lists none of"),
        ("cache_write", f"{WRITE} {TOKEN} {HEAD}", {"cache_dtypes": "int8"}, "only one kind"),
        ("cache_write", WRITE, {"cache_dtypes": "nvfp4"}, "needs k_block_scales"),
        ("cache_write", f"{WRITE} {BLOCK}", {"cache_dtypes": "nvfp4", "head_sizes": 72}, "of 72"),
        ("cache_write", f"{WRITE} {BLOCK}", {"cache_dtypes": "nvfp4", "layout": "x_packed"}, "nhd"),
        ("cache_write", "key value kv_cache slots", {"layout": "ds_656"}, "only `key`"),
        ("paged_attention", f"{READ} {TOKEN} q_scale", {"cache_dtypes": "int4"}, "q_scale"),
        ("paged_attention", f"q k v {HEAD}", {"cache_dtypes": "int8"}, "take the cache"),
        ("paged_attention", "q kv_cache", {"layout": "ds_656"}, "unknown layout"),
        ("mla_attention", "q kv_cache", {"layout": "ds_656", "head_sizes": 512}, "576 lanes"),
        ("mla_attention", "q kv_cache", {"cache_dtypes": "int4"}, "no caches of int4"),
        ("write_attention", f"q {WRITE} {TOKEN}", {"cache_dtypes": "int4"}, "no caches of int4"),
        ("copy_pages", "source target pairs", {"cache_dtypes": "nvfp4"}, "no caches of nvfp4"),
    ],
)
def test_an_impossible_declaration_is_a_usage_error(op, wants, options, words):
    with pytest.raises(oracle.UsageError, match=words):
        registry.bind(declaration(idle(op, wants, **options)))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"k_scale_cache": torch.ones(40, 16, 2)}, "needs the tensor `v_scale_cache`"),
        (dict.fromkeys(TOKEN.split(), torch.ones(40, 2, 16)), r"should be float32 \[40, 16, 2\]"),
        (dict.fromkeys(HEAD.split(), torch.ones(4)), "one scale for each KV head"),
        (dict.fromkeys(HEAD.split(), torch.ones(2)) | {"k_scale": 2.0}, "takes no others"),
        (dict.fromkeys(BLOCK.split(), torch.ones(40, 16, 2, 2)), "has no k_block_scales"),
        (dict.fromkeys(READ.split()[1:], torch.ones(40, 16, 2, 16).byte()), "needs its scales"),
    ],
)
def test_verify_names_scales_that_do_not_fit(given, words):
    call = attention_call(**dict.fromkeys(READ.split()[1:], normal(40, 16, 2, 32).to(E4M3)))
    with pytest.raises(oracle.UsageError, match=words):
        oracle.verify("paged_attention", call["q"], **call | given)
