import numpy as np
import pytest
from op_reference import attention_case, packed_inputs, reference


def case(rng, positions, heads=4, kv_heads=2, head_dim=32, capacity=200, **options):
    return attention_case(rng, positions, heads, kv_heads, head_dim, capacity, np.float16, **options)


def check(device, op, operands):
    """A query's rounding reaches the output through scores several times its size."""
    device.check(op, operands, tolerance=5 * device.rounding)


REAL_HEADS = {
    "E2B sliding": {"heads": 8, "kv_heads": 1, "head_dim": 256, "window": 512, "capacity": 576},
    "E2B full": {"heads": 8, "kv_heads": 1, "head_dim": 512, "rotary_pairs": 64, "capacity": 2200},
    "12B full": {"heads": 16, "kv_heads": 1, "head_dim": 512, "rotary_pairs": 64, "capacity": 700},
    "26B sliding": {"heads": 16, "kv_heads": 8, "head_dim": 256, "window": 1024, "capacity": 1088},
}


@pytest.mark.parametrize("tokens", [1, 13])
@pytest.mark.parametrize("name", REAL_HEADS)
def test_real_heads(device, rng, tokens, name):
    check(device, *case(rng, range(600, 600 + tokens), **REAL_HEADS[name]))


@pytest.mark.parametrize("owner", [True, False])
@pytest.mark.parametrize(
    ("start", "tokens", "window", "capacity"),
    [
        (0, 1, 0, 200),
        (0, 150, 0, 200),
        (192, 8, 0, 200),
        (0, 4, 8, 12),
        (45, 4, 8, 12),
        (250_000, 5, 70, 110),
        (1000, 120, 40, 160),
        (2100, 3, 0, 4096),
        (1010, 30, 0, 4096),
    ],
)
def test_full_and_ring_caches(device, rng, owner, start, tokens, window, capacity):
    options = {"window": window, "capacity": capacity, "owner": owner}
    check(device, *case(rng, range(start, start + tokens), **options))


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize(
    "options",
    [
        {"value_norm": False, "scale": 0.2, "epsilon": 0.5},
        {"rotary_pairs": 0},
        {"heads": 3, "kv_heads": 1, "head_dim": 48, "rotary_pairs": 5},
        {"heads": 2, "kv_heads": 2, "head_dim": 192},
    ],
    ids=lambda options: "-".join(options),
)
def test_attributes(device, rng, tokens, options):
    check(device, *case(rng, range(50, 50 + tokens), **options))


@pytest.mark.parametrize("window", [0, 20])
@pytest.mark.parametrize("positions", [[150, 3, 3, 77], [*range(0, 190, 10), 5, 5]])
def test_a_reader_may_skip_and_repeat(device, rng, positions, window):
    check(device, *case(rng, positions, owner=False, window=window))


@pytest.mark.parametrize("tokens", [6, 70])
def test_an_image_sees_ahead_to_its_horizon(device, rng, tokens):
    positions = np.arange(29, 29 + tokens)
    horizons = np.where(positions > 29, positions[-2], positions)
    check(device, *case(rng, positions, horizons=np.maximum(horizons, positions), window=24))


@pytest.mark.parametrize("tokens", [2, 20])
def test_slots_that_no_token_sees_may_hold_anything(device, rng, tokens):
    op, operands = case(rng, range(70, 70 + tokens), window=20)
    clean = device.run(op, operands)[0]
    operands["cache"][:, :, :51] = operands["cache"][:, :, 70:] = np.nan
    np.testing.assert_array_equal(device.run(op, operands)[0], clean)
    assert np.isfinite(clean).all()


def test_an_owner_writes_its_slots_in_place_and_no_others(device, rng):
    op, operands = case(rng, range(10, 14), window=8, capacity=12)
    inputs = packed_inputs(op, operands)
    cache = inputs[op.operands.index("cache")]
    assert device.run_packed(op, inputs)[1] is cache
    np.testing.assert_array_equal(cache[:, :, 2:10], operands["cache"][:, :, 2:10])
    np.testing.assert_allclose(cache, reference(op, operands)[1], rtol=2**-10, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 70, "capacity": 90},
        {"capacity": 4096},
        {"heads": 16, "kv_heads": 1, "head_dim": 512, "window": 40, "capacity": 64},
    ],
    ids=["ring", "full", "wide"],
)
def test_a_tokens_bits_do_not_depend_on_the_step(device, rng, options):
    device.check_step_sizes_agree(*case(rng, range(2108, 2116), **options))


def test_no_tokens(device, rng):
    op, operands = case(rng, [])
    y, cache = device.run(op, operands)
    assert y.shape == (0, 128)
    np.testing.assert_array_equal(cache, operands["cache"])
