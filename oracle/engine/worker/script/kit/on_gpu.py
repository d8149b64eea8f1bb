# mypy: ignore-errors
"""Other ways to launch a kernel on a GPU."""

import torch

from .calling import listed


def behind_other_work(kernel):
    """Calls on a stream of their own, while first the default stream and then that one is busy."""
    own, busy = torch.cuda.Stream(), [torch.cuda.default_stream()]

    def contents(values):
        tensors = [x for x in listed(values) if torch.is_tensor(x) and x.numel() < 2**26]
        return [x.view(getattr(torch, f"int{8 * x.itemsize}")) for x in tensors]

    def run(**arguments):
        given = filter(torch.is_tensor, listed([*arguments.values()]))
        data = contents([x for x in given if x.is_floating_point()])
        saved = [x.clone() for x in data]
        for x in data:
            x.fill_(-1)  # NaN, until the stream has come to the copy below
        torch.cuda.synchronize()
        with torch.cuda.stream(busy.pop() if busy else own):
            torch.cuda._sleep(1_000_000_000)
        with torch.cuda.stream(own):
            for x, values in zip(data, saved, strict=True):
                x.copy_(values)
            returned = kernel(**arguments)
            data += contents(returned)
            early = [x.clone() for x in data]
        torch.cuda.synchronize()
        if not all(map(torch.equal, early, data)):
            raise RuntimeError("the results changed after the current stream had finished")
        return returned

    return run


def as_a_graph(kernel):
    """The next call is captured. It and all later ones replay the graph."""
    graph, captured = torch.cuda.CUDAGraph(), []

    def run(**arguments):
        if not captured:
            with torch.cuda.graph(graph):
                captured.append(kernel(**arguments))
        graph.replay()
        return captured[0]

    return run
