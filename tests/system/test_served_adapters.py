"""Adapters and action spaces, through a real server and client."""

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Sequence, Tuple

from motorpool.core import InvalidInputError, TooLargeError
from motorpool.driver import connect
from motorpool.engine import load_policy

from ..support import graphs
from ..support.action_spaces import LOGITS, SCORES, assert_is, graph
from ..support.images import FILTER, PHOTO, camera
from ..support.local import play
from ..support.processes import Server
from ..support.released import write_bundle


def test_a_client_gets_a_tuple_over_the_wire(tmp_path):
    space = Tuple([Discrete(2, start=-5), MultiDiscrete([3], dtype=np.int16)])
    with Server(graph(tmp_path, LOGITS)) as server:
        with connect(server.address, action_space=space) as policy, policy.episode() as episode:
            assert_is(space, episode.act(SCORES), (-4, [1]))
        with pytest.raises(InvalidInputError, match="numbers of a fixed shape"):
            connect(server.address, action_space=Dict(a=Discrete(5), b=Sequence(Discrete(2))))


def test_the_blocking_client_prefetches_with_history_over_the_wire(tmp_path, transport):
    graphs.mlp(tmp_path / "m.onnx", inputs=7, outputs=6)
    parts = '[[inputs.obs.parts]]\nfrom = "x"\nsize = 2\nhistory = 3\n'
    parts += "[[inputs.obs.parts]]\nprevious_action = true"
    write_bundle(tmp_path, "m.onnx", f"horizon = 4\naction.chunk = true\n{parts}")
    observations, buffer = np.random.default_rng(0).normal(size=(30, 2)), np.zeros(2)
    with (
        Server(tmp_path) as server,
        connect(server.address, prefetch=2, transport=transport) as policy,
    ):
        with policy.episode() as episode:
            served = [episode.act(np.add(seen, 0, out=buffer)) for seen in observations]
        assert server.metric("requests_total") == 8
        assert server.metric("live_episodes") == 0
    np.testing.assert_array_equal(served, play(load_policy(tmp_path), observations, prefetch=2))


def test_the_client_compresses_images_and_sends_only_what_is_read(tmp_path):
    graphs.echo(tmp_path / "m.onnx", 300, 400, 3)
    write_bundle(tmp_path, "m.onnx", camera('channels = "bgr"'))
    smooth = np.asarray(PHOTO.resize((4, 3)).resize((400, 300), FILTER.BICUBIC))
    seen = {"camera": smooth[..., ::-1], "depth": np.zeros(10**6)}
    with Server(tmp_path, "--max-message-bytes", smooth.nbytes // 2) as server:
        with connect(server.address) as policy, pytest.raises(TooLargeError):
            policy.episode().act(seen)
        for file_format, tolerance in (("png", 0), ("jpeg", 6)):
            with connect(server.address, compress=file_format) as policy:
                np.testing.assert_allclose(policy.episode().act(seen), smooth, atol=tolerance)


def test_gray_images_reach_a_server_as_files(tmp_path):
    graphs.echo(tmp_path / "m.onnx", 2, 6, 8)
    options = 'layout = "hw"\nresize = [6, 8]\nfit = "stretch"'
    write_bundle(tmp_path, "m.onnx", camera(options, "history = 2", "chw"))
    images = [np.full((900, 1200), level, np.uint8) for level in (10, 200)]
    with Server(tmp_path, "--max-message-bytes", images[0].nbytes // 2) as server:
        for file_format in ("png", "jpeg"):
            with connect(server.address, compress=file_format) as policy, policy.episode() as run:
                assert policy.spec.observations["camera"].image == "hw"
                assert [run.act({"camera": f}) for f in images][-1][:, 0, 0].tolist() == [10, 200]
