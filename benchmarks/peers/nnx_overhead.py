"""The small MLP in NNX beside the same in Linen, both through `TrainLoop`."""

from flax import nnx

from benchmarks.peers import loops, mlp
from benchmarks.peers.race import Peer, Race
from flax_extra.nnx import adapt


def make_model(rngs):
    first, second, last = (nnx.Linear(64, width, rngs=rngs) for width in (64, 64, 10))
    return nnx.Sequential(first, nnx.relu, second, nnx.relu, last)


def ours():
    return loops.train_loop(adapt(make_model), mlp.OPTIMIZER, mlp.BATCHES)


RACES = [Race("The MLP in NNX", ours, [Peer("the MLP in Linen", mlp.ours)])]
