"""The GPU backends, end to end."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bundles import assistant_checkpoint
from closeness import relative_error
from tiny_models import VOCABULARY, random_tokens, reference_logits, tiny_model

import g4export
from g4export.bundle.reader import Bundle
from g4export.plugins.tensorrt import plugins
from g4export.runtime.backends.base import largest
from tests.tensorrt.checks import HALF_TOLERANCE, assert_drafts_match, assert_steps_match

TARGETS = ["tensorrt", "tensorrt-rtx", "cuda"]


def with_drafter(machine, target, quant="none"):
    return machine.load("e2b", target, quant, drafter=assistant_checkpoint("e2b", True))


@pytest.mark.parametrize("target", TARGETS)
def test_steps_drafts_and_the_best_logits(machine, target):
    # A server loads a model in one thread and runs it in another.
    with with_drafter(machine, target) as model, ThreadPoolExecutor(1) as pool:
        pool.submit(assert_steps_match, model, "e2b").result()
        for count in (1, 40, VOCABULARY + 1):
            expected = largest(model._backend.output("logits")[2], count)
            np.testing.assert_array_equal(model._backend.top(2, count), expected)
        model.reset()
        assert_drafts_match(model, "e2b", True)


def test_experts_and_a_whole_chunk_of_logits(machine):
    tokens = random_tokens(40)
    with machine.load("26b", "tensorrt", prefill_chunk=40) as model:
        assert (
            relative_error(model.logits(tokens), reference_logits(tiny_model("26b"), tokens)) < HALF_TOLERANCE
        )


def test_a_token_has_the_same_bits_in_a_step_of_any_size(machine):
    with machine.load("26b", "tensorrt", "mixed") as model:
        context, tokens, results = model._context, random_tokens(8), []
        for sizes in ([8], [1, 2, 5]):
            context.reset()
            rows = []
            for size in sizes:
                context.step(tokens[len(context.tokens) :][:size], size)
                rows.append(context.backend.output("logits"))
            results.append(np.concatenate(rows).tobytes())
        assert results[0] == results[1]


def test_snapshots_restore_the_rings_and_reuse_their_memory(stand_ins):
    with stand_ins.load("e2b", "cuda") as model:
        backend, context = model._backend, model._context
        context.step(random_tokens(8), 0)
        saved = backend.save_caches([0, 1])
        context.step([7], 1)
        expected = backend.logits(0)
        context.reset()
        context.step(random_tokens(8, seed=1), 0)
        backend.restore_caches(saved)
        context.step([7], 1)
        np.testing.assert_array_equal(backend.logits(0), expected)
        allocations = stand_ins.gpu.calls["cuMemAlloc"]
        del saved
        backend.save_caches([0, 1])
        assert stand_ins.gpu.calls["cuMemAlloc"] == allocations


def test_decoding_is_one_graph_a_step_and_closing_frees_everything(stand_ins):
    gpu = stand_ins.gpu
    with with_drafter(stand_ins, "tensorrt") as model:
        assert len(gpu.graphs) == 8 + 1
        gpu.calls.clear()
        gpu.downloaded_bytes = stand_ins.enqueues = 0
        tokens = model.generate([5], max_tokens=4, temperature=0, speculate=False).token_ids
        assert (gpu.calls["cuGraphLaunch"], stand_ins.enqueues) == (len(tokens), 0)
        assert gpu.downloaded_bytes == 8 * len(tokens)  # an id and its logit
        assert not gpu.calls.keys() & {"cuMemAlloc", "cuMemHostAlloc", "cuModuleLoadData"}
        assert tokens == reference_logits(tiny_model("e2b"), [5, *tokens[:-1]]).argmax(1).tolist()
    assert not (gpu.blocks or gpu.pinned or gpu.graphs or gpu.streams)


@pytest.mark.parametrize("integrated", [False, True])
def test_weights_are_uploaded_once_and_the_per_layer_table_is_not(stand_ins, monkeypatch, integrated):
    dropped, stand_ins.gpu.integrated = [], integrated
    monkeypatch.setattr(os, "posix_fadvise", lambda file, offset, nbytes, advice: dropped.append(nbytes))
    with with_drafter(stand_ins, "tensorrt") as model:
        index = Bundle(stand_ins.folder).weight_index()
        assert index.keys() - model._backend._weights.keys() == {"embed_tokens_per_layer"}
        del index["embed_tokens_per_layer"]
        assert sum(dropped) == integrated * sum(extent.nbytes for extent in index.values())


def test_an_engine_that_copies_its_caches_is_still_right(stand_ins, caplog):
    stand_ins.in_place = False
    plugins._warn_of_cache_copies.cache_clear()
    with stand_ins.load("e2b", "tensorrt") as model:
        assert_steps_match(model, "e2b")
    assert "does not update its caches in place" in caplog.text


def test_an_interrupt_inside_a_plugin_is_not_taken_for_a_failure(stand_ins, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def execute(context, stream):
        with contextlib.suppress(BaseException):  # as the bindings do around each call to a plugin
            signal.raise_signal(signal.SIGINT)
            return True
        return False

    with stand_ins.load("e2b", "tensorrt") as model:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(type(model._backend._prefiller.context), "execute_async_v3", execute)
            model.generate(random_tokens(5), max_tokens=1)
        model.reset()
        assert_steps_match(model, "e2b", [(2, 1)])


def test_rtx_keeps_its_compiled_kernels(stand_ins):
    stand_ins.load("e2b", "tensorrt-rtx").close()
    g4export.load(stand_ins.folder).close()
    assert stand_ins.restored_kernels == [b"kernels"]


def test_running_out_of_memory_gives_the_numbers_and_leaks_nothing(stand_ins):
    stand_ins.gpu.capacity = 1 << 20
    message = (
        r"activations need 1\.0 MiB, and 0\.\d MiB of 1\.0 MiB are free after 0\.\d MiB of weights.*--quant"
    )
    with pytest.raises(g4export.G4ExportError, match=message):
        stand_ins.load("e2b", "tensorrt")
    assert not (stand_ins.gpu.blocks or stand_ins.gpu.pinned)


def test_an_engine_with_wrong_results_is_not_trusted(stand_ins):
    bundle = stand_ins.bundle("e2b", "tensorrt")
    extent = Bundle(bundle).weight_index()["layers.0.self_attn.o_proj"]
    with (bundle / "weights.bin").open("r+b") as file:
        file.seek(extent.offset + extent.nbytes // 2)
        file.write(bytes(extent.nbytes // 2))
    for attempt in (g4export.build, g4export.load):
        with pytest.raises(g4export.G4ExportError, match="does not match its stored outputs"):
            attempt(bundle)
    assert not stand_ins.gpu.blocks


def test_the_cuda_provider_may_not_fall_back_to_the_cpu(stand_ins):
    stand_ins.cuda_libraries = False
    with pytest.raises(g4export.G4ExportError, match="CUDA libraries did not load"):
        stand_ins.load("e2b", "cuda")
