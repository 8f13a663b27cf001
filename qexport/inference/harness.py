"""A session as an lm-eval model."""

from typing import Any

from lm_eval import evaluator, utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from qexport.data.chat import shown
from qexport.inference.session import Session, greedy
from qexport.tokenizer.tokenizer import Tokenizer

GENERATED_TOKENS = 256  # lm-eval's own default


class SessionLM(TemplateLM):
    def __init__(self, session: Session, tokenizer: Tokenizer, stops: list[int]) -> None:
        super().__init__()
        self.session, self.text, self.stops = session, tokenizer, set(stops)

    @property
    def eot_token_id(self) -> int:
        return int(self.text.inner.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        bos = self.text.inner.bos_token_id
        return self.eot_token_id if bos is None else int(bos)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        return ([] if add_special_tokens is False else self.text.prefix) + self.text.encode(string)

    def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        return [self._score(context, continuation) for _, context, continuation in requests]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            tokens = self.tok_encode(request.args[0])
            windows = utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.session.context, context_len=1)
            totals.append(sum(self._score(*utils.make_disjoint_window(window))[0] for window in windows))
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """The continuation's log-probability, and whether greedy decoding gives it."""
        continuation = continuation[-self.session.context :]
        self.session.reset()
        logits = self.session.feed((context + continuation)[:-1][-self.session.context :])[-len(continuation) :]
        chosen = logits.log_softmax(-1)[range(len(continuation)), continuation]
        return float(chosen.sum()), logits.argmax(-1).tolist() == continuation

    def _generate(self, context: str, settings: dict[str, Any]) -> str:
        normalized, prompt = normalize_gen_kwargs(settings, GENERATED_TOKENS), self.tok_encode(context)
        ends, wanted = normalized["until"], normalized["max_gen_toks"]
        # A long prompt loses its start, to leave the answer up to half of the context.
        prompt = prompt[min(wanted, self.session.context // 2) - self.session.context :]
        tokens, text = [], ""
        for token in greedy(self.session, prompt, min(wanted, self.session.context - len(prompt)), self.stops):
            tokens.append(token)
            text = shown(self.text, tokens)
            if cuts := [text.index(end) for end in ends if end and end in text]:
                return text[: min(cuts)]
        return text


def run_tasks(model: SessionLM, tasks: dict[str, Any], limit: int | None) -> dict[str, dict[str, float]]:
    results = evaluator.simple_evaluate(model, tasks=list(tasks.values()), limit=limit, log_samples=False)["results"]
    return {
        task: {
            name.removesuffix(",none"): value
            for name, value in metrics.items()
            if "," in name and isinstance(value, float)
        }
        for task, metrics in results.items()
    }
