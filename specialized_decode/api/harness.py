"""`harness_model`: a model as lm-evaluation-harness takes it."""

from typing import Any

from ..errors import UnsupportedError


def harness_model(model: Any, tokenizer: Any, **options: Any) -> Any:
    """For `lm_eval.simple_evaluate(model=...)`. The options are those of the harness's `HFLM`.

    Its log-likelihoods come from `loglikelihood`, and its generations from a `Scheduler`.
    """
    try:
        from .harness_adapter import HarnessModel
    except ImportError as error:
        raise UnsupportedError(f"it needs {error.name}; install specialized-decode[eval]") from None
    return HarnessModel(model, tokenizer, **options)
