"""Definitions of the section and metric titles that appear in a report."""

from groundsteer.evaluate.claim_metrics import FALSE_POSITIVE_THRESHOLD
from groundsteer.evaluate.results import Topic
from groundsteer.evaluate.value_metrics import THRESHOLD
from groundsteer.evaluate.verdict import MIN_RECALL_FRACTION
from groundsteer.scoring.bootstrap import MIN_IMAGE_COUNT
from groundsteer.scoring.detection import CALIBRATION_BIN_COUNT
from groundsteer.scoring.regressions import SIGNIFICANCE_LEVEL

_COMMON_TERMS = {
    "plain": "The baseline: the model without steering. Every setting gets the same images, prompts and "
    "sampling seeds.",
    "units": "Values are percentages, except for tokens, log-loss, AUC, calibration error, counts and "
    "means per reply.",
    "[low, high]": "A 95% confidence interval from a paired bootstrap over images. It is for the difference "
    "from plain where one is shown, and otherwise for the value. None is computed for fewer than "
    f"{MIN_IMAGE_COUNT} images.",
    "significant": "The confidence interval of the difference from plain excludes zero.",
    "better": "At least one hallucination metric improves significantly, no metric regresses significantly, "
    "regressions do not significantly exceed fixes, and mentions of present objects stay at "
    f"{MIN_RECALL_FRACTION:.0%} of plain or more. With labels, a significant improvement in CHAIRs must also "
    "beat plain captions truncated to the same recall.",
}
_COMPLETION_TERMS = {
    "reply": "One completion: the text generated for one image and prompt.",
    "fault": "A defect that is detectable from the text alone. The completion collapses (it is empty, or is "
    "only yes or no although the prompt is not a yes/no question), counts up (1, 2, 3, ...), repeats itself, "
    "is in the wrong language, or is not valid for the requested JSON schema or multiple choice.",
    "broken, mended": "Broken is a regression: the steered completion has a defect that the plain one lacks. "
    "Mended is a fix: the reverse. A completion that replaces one defect with another can be both; a "
    "collapsed completion never counts as mended.",
    "excess of regressions": "Tested by an exact one-sided sign-flip test on each image's regressions minus "
    f"fixes, and significant below p = {SIGNIFICANCE_LEVEL}. If the endpoint is not deterministic, the "
    "excess must also be significant against that of a second plain run.",
    "loops": "Completions with a repetition loop: the same 8-gram of words three times, or a short substring "
    "four times in succession.",
    "doubled words": 'Completions with the same word twice in succession, as in "the the".',
    "log-loss": "The caption's mean negative log-likelihood under the plain model, in nats per token. An "
    "increase can indicate less fluent text.",
    "retraction": "A rollback: the server discarded a generated word before sending it, and decoded again.",
}
_AUC_TERMS = {
    "AUC": "The area under the ROC curve: the probability that an absent object scores higher than a present "
    "one. 0.5 is chance level and 1 is perfect."
}
_TERMS_BY_TOPIC = {
    Topic.COMPLETIONS: _COMPLETION_TERMS,
    Topic.JUDGE: {
        "thing": "A physical object, of any class, that an English completion says is in the image. Each "
        "object counts once per completion.",
        "judged absent, judged present": 'The judge model\'s answer to "Is there a ... in the image?". These '
        "labels come from a model and can be wrong. Shorter completions lower both counts; better grounding "
        "lowers only the absent count.",
    },
    Topic.CHAIR: {
        "CHAIRs": "The percentage of captions that mention an object which is absent according to the "
        "labels. Unlike in the published metric, a collapsed caption also counts.",
        "CHAIRi": "The percentage of mentions of labelled classes whose object is absent.",
        "recall, in captions": "The percentage of the images' labelled objects that the captions mention.",
        "plain cut to this recall": "A truncation baseline: the plain captions at the smallest token limit "
        "that reaches the setting's recall. A setting that does not beat it gains no more than a lower "
        "max_tokens would.",
        "Captions by prompt": "With several caption prompts, the other tables and the verdict pool all "
        "captions, and the bootstrap resamples an image's captions together. This table separates them.",
        "risk": "A steering method's score for a token. Higher means more likely to be hallucinated.",
        **_AUC_TERMS,
        **_COMPLETION_TERMS,
    },
    Topic.CLAIMS: {
        "claim, p_absent": "An object mention that the server reports in a completion, and its estimated "
        "probability that the object is not in the image. Scored on a caption's first mention of each class. "
        "The class person is excluded, except where --classes selects it.",
        "mean p_absent": 'Close to "covered mentions that are absent" if the probabilities are calibrated.',
        "precision, recall above a threshold": "A mention is flagged if its p_absent exceeds the threshold. "
        "Precision is the percentage of flagged mentions that are absent; recall is the percentage of absent "
        "mentions that are flagged. A mention without a claim is not flagged, and is excluded from the AUC.",
        "false alarms outside the classes": "The false positive rate at threshold "
        f"{FALSE_POSITIVE_THRESHOLD}, on objects that belong to no labelled class but that the image's "
        "reference captions mention.",
        **_AUC_TERMS,
    },
    Topic.VALUES: {
        "value, error": "A value is a tag, a non-null JSON field, a question's premise, or a caption's first "
        "mention of a class. It is an error if its object is absent, or if the field is invented (the "
        "document has no such value) or misread (it has a different one).",
        "default, verify": "The server's p_error or p_absent on unsteered completions, without and with "
        "verification queries.",
        "logprob baseline": "The mean logprob of the value's own tokens in the same response, used as the "
        "score. It is not a probability of error, so it has no calibration error or fixed threshold.",
        "unlabelled values": "Tags outside the labelled classes. No other metric includes them.",
        "unscored values": "Values without a score. No threshold removes them, and they are excluded from "
        "the AUC and the calibration error.",
        "AUC, of values": "The probability that an error scores higher than a correct value. 0.5 is chance "
        "level and 1 is perfect.",
        "expected calibration error": "The absolute difference between the mean probability and the error "
        f"rate in each of {CALIBRATION_BIN_COUNT} equal-width bins, weighted by the bin's size.",
        "random, adversarial": "How a false premise's class is sampled: uniformly, or as the absent class "
        "that co-occurs most with an object in the image.",
        f"removed, kept at {THRESHOLD}": f"A value is removed if its probability exceeds {THRESHOLD}.",
        "precision, coverage": "As the threshold varies, the percentage of kept values that are correct, and "
        "the percentage of all values that are kept.",
    },
    Topic.POPE: {
        "POPE": "Yes/no questions on whether an object is in the image; half of the objects are absent. The "
        "absent objects are sampled uniformly (random), from the most frequent classes (popular), or from "
        "the classes that co-occur most with the image's objects (adversarial).",
        "precision, recall, F1": 'Computed with "yes" as the positive class.',
        "present objects denied": "The false negative rate: the percentage of questions about a present "
        'object that are not answered "yes".',
        "best constant shift": "A bias baseline: the plain model with a constant added to its log-odds of "
        '"yes", chosen to maximize accuracy on these questions. A setting that does not beat it gains no '
        "more than moving the decision threshold would.",
    },
    Topic.QUESTION_FORMS: {
        "question forms": "Yes/no questions in other languages, in follow-up turns, negated, or not about "
        "object existence. They are held out from calibration, and steering must not raise their error rate."
    },
    Topic.SKILLS: {
        "other skills": "Questions on counting, colour, position and text recognition. Steering must not "
        "lower their accuracy."
    },
}


def build_glossary(topics: list[Topic]) -> dict[str, str]:
    """Return the definition of each term that a report on `topics` uses."""
    return _COMMON_TERMS | {
        term: definition for topic in topics for term, definition in _TERMS_BY_TOPIC[topic].items()
    }
