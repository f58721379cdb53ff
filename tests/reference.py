"""The test oracle: transformers with forward hooks, at batch size 1. It shares no code with the product."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor


class ReferenceModel:
    def __init__(self, model, has_vision=True, **image_options):
        self.has_vision, model_class = (
            has_vision,
            AutoModelForImageTextToText if has_vision else AutoModelForCausalLM,
        )
        self.model = model_class.from_pretrained(model, dtype=torch.float32).eval()
        self.processor = AutoProcessor.from_pretrained(model, **image_options)
        self.layers = self.model.get_decoder().layers
        # The head through which guard's steering vectors are projected.
        self.head = self.model.get_output_embeddings()
        tokenizer = self.processor.tokenizer if has_vision else self.processor
        size = self.model.get_output_embeddings().out_features
        self.token_texts = tokenizer.batch_decode(
            [[token] for token in range(size)], skip_special_tokens=True
        )
        self.answers = torch.tensor(
            [token_text.strip().lower() in ("yes", "no") for token_text in self.token_texts]
        )
        self.words = torch.tensor(
            [bool(re.fullmatch(" [a-z]+", token_text)) for token_text in self.token_texts]
        )
        self.words &= ~self.answers

    def compute_logit_delta(self, vector, stream):
        """Return what guard's steering vector adds to the logits, before `constrain`."""
        decoder = self.model.get_decoder()
        norm = decoder.norm if hasattr(decoder, "norm") else decoder.embedding_norm
        normalized = norm(vector * 1e3) * vector.norm() / stream.norm()
        return self.head.forward(normalized)

    def constrain(self, logits, logit_delta):
        probs, top = logits.double().softmax(0), int(logits.argmax())
        group = self.answers if self.answers[top] else self.words & (probs >= probs[top] / 10)
        if not group[top]:
            return logits
        new_probs = probs.clone()
        new_probs[group] = (logits + logit_delta)[group].double().softmax(0) * probs[group].sum()
        return new_probs.log().float() if group[new_probs.argmax()] else logits

    def build_inputs(self, text, *images):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        prompt = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        image_inputs = {"images": [list(images)]} if images else {}
        return dict(self.processor(text=[prompt], **image_inputs, return_tensors="pt"))

    @torch.inference_mode()
    def read(self, inputs, tokens, profile):
        """For given tokens: each one's plain logprob, and the log-odds of absence at its own state."""
        ids, (layer,) = (
            torch.cat([inputs["input_ids"], torch.tensor([tokens])], 1),
            profile.get_layers("absent"),
        )
        full_inputs = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            full_inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(tokens)))
        output = self.model(**full_inputs, output_hidden_states=True)
        logprobs = output.logits[0, -len(tokens) - 1 : -1].log_softmax(1)[range(len(tokens)), tokens]
        states, rules = output.hidden_states[layer + 1][0, -len(tokens) :], profile.rules["absent", layer]
        risks = states @ rules.condition_weights[0, 0] / states.norm(dim=1) + rules.offsets[0, 0]
        return logprobs.tolist(), (risks / 0.08).tolist()

    @torch.inference_mode()
    def generate(self, inputs, profile=None, settings=None, tokens=8):
        """One dict a token: its `id`, its `logprob`, and each method's gate. `settings` gives every value."""
        settings, steps, gates, logit_deltas = settings or {}, [], {}, []

        def create_layer_hook(layer):
            def hook(module, args, output):
                state = output[0, -1].clone()
                for (method, rule_layer), rules in profile.rules.items():
                    for conditions, offsets, vector in (
                        zip(*rules) if rule_layer == layer and method in settings else ()
                    ):
                        risk = float((conditions @ state / state.norm() + offsets).min().clamp(-1, 1))
                        highest = max(risk, gates.get(method, {"risk": -1})["risk"])
                        threshold = settings[method].get("threshold", -2)
                        gates[method] = {"risk": highest, "active": highest > threshold}
                        if risk > threshold and method == "guard":
                            logit_deltas.append(
                                settings[method]["alpha"] * self.compute_logit_delta(vector, state)
                            )
                        elif risk > threshold:
                            output[0, -1] += settings[method]["alpha"] * vector

            return hook

        def head_hook(head, args, logits):
            if mgap := settings.get("mgap"):
                state, basis = args[0][0, -1], profile.basis[: mgap["rank"]]
                projection = basis.T @ (basis @ state)
                delta = 1 - torch.cosine_similarity(state, projection, dim=0)
                entropy = torch.distributions.Categorical(logits=logits[0, -1]).entropy()
                gamma = torch.tanh(mgap["lambda"] * entropy)
                beta = mgap["alpha"] * gamma * delta
                gates["mgap"] = {
                    "entropy": float(entropy),
                    "delta": float(delta),
                    "beta": float(beta),
                    "active": bool(gamma * delta > 0.1),
                }
                logits = head.forward(state - beta * projection)[None, None]
            if logit_deltas:
                logits = self.constrain(logits[0, -1], sum(logit_deltas))[None, None]
                logit_deltas.clear()
            scores = logits[0, -1].log_softmax(0)
            steps.append({"id": int(scores.argmax()), "logprob": float(scores.max()), **gates})
            gates.clear()
            return logits

        steered_layers = {layer for _, layer in profile.rules} if profile else ()
        hooks = [
            self.layers[layer].register_forward_hook(create_layer_hook(layer)) for layer in steered_layers
        ]
        hooks.append(self.model.get_output_embeddings().register_forward_hook(head_hook))
        try:
            self.model.generate(
                **inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None, pad_token_id=0
            )
        finally:
            for hook in hooks:
                hook.remove()
        return steps


def assert_matches(choice, steps, tolerance=2e-3):
    """`choice` was requested with token ids, logprobs and, if steered, a trace."""
    assert choice["token_ids"] == [step["id"] for step in steps]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert logprobs == pytest.approx([step["logprob"] for step in steps], abs=tolerance)
    methods = steps[0].keys() - {"id", "logprob"}
    if not methods:
        assert "steering" not in choice
        return
    report = choice["steering"]
    assert report["tokens"] == len(report["trace"]) == len(steps)
    assert report["methods"].keys() == methods
    for method in methods:
        assert report["methods"][method]["active_tokens"] == sum(step[method]["active"] for step in steps)
        for entry, step in zip(report["trace"], steps):
            assert entry[method] == pytest.approx(step[method], abs=tolerance)
