"""A few plain captions, on which REVIS's threshold is set and MGAP's gates are ablated."""

import torch
from torch import Tensor

from groundsteer.calibrate.collector import Collector
from groundsteer.datasets.images import ImageRecord
from groundsteer.datasets.questions import CAPTION_PROMPT
from groundsteer.vllm_adapter.offline_engine import GenerationRequest

MAX_IMAGE_COUNT = 24


class CaptionSample:
    """The concatenated tokens of a few plain captions, with their hidden states at every layer."""

    def __init__(self, collector: Collector, images: list[ImageRecord]) -> None:
        requests = [
            GenerationRequest.from_text(image.path, CAPTION_PROMPT, 128) for image in images[:MAX_IMAGE_COUNT]
        ]
        captions = collector.generate_plain("Captions for MGAP and REVIS", requests, collector.all_layers)
        self.engine = collector.engine
        self.hidden_states = torch.cat([caption.hidden_states for caption in captions])
        self.final_hidden_states = torch.cat([caption.final_hidden_states for caption in captions])
        self.entropy = torch.cat([caption.entropy for caption in captions])
        self.logprobs = torch.cat([caption.logprobs for caption in captions])
        candidate_ids = torch.cat([caption.candidate_ids for caption in captions])
        self.token_ids, self.candidate_columns = candidate_ids.unique(return_inverse=True)

    def compute_readout(self) -> Tensor:
        """Return [hidden_size, len(token_ids)]: the map from `final_hidden_states` to logits."""
        return self.engine.compute_readout(self.token_ids.tolist(), through_norm=False)

    def compute_changed_fraction(self, logit_deltas: Tensor) -> float:
        """Return the fraction of top tokens that `logit_deltas` [num_tokens, len(token_ids)] would change."""
        steered_logits = self.logprobs + logit_deltas.gather(1, self.candidate_columns)
        return float((steered_logits.argmax(1) > 0).float().mean())
