import pytest

import specialized_decode as sd
from examples import continuous_batching
from examples.continuous_batching import Request, serve

from .models import forward, make_model, random_tokens


def test_continuous_batching_gives_each_request_its_own_greedy_tokens(place):
    model = make_model(**place)
    requests = [
        Request(random_tokens(length), count) for length, count in ((5, 20), (70, 3), (1, 1), (9, 8), (2, 6))
    ]
    ended = list(serve(sd.Decoder(model, max_sequences=3), requests, max_batch=3, stop=None))
    assert len(ended) == 5 and ended[0] is requests[2] and ended[-1] is requests[0]
    for request in requests:
        logits = forward(model, request.prompt + request.output)[len(request.prompt) - 1 : -1]
        behind = logits.max(1).values - logits[range(request.max_new_tokens), request.output]
        assert behind.max() <= (0.15 if logits.is_cuda else 1e-4)


@pytest.mark.hub
def test_continuous_batching_as_a_script(capsys):
    continuous_batching.main()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 4 and "Paris" in lines[0]
