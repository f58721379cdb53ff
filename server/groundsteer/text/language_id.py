"""Identifies the language of a completion, and abstains when the classifier is not confident."""

from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from groundsteer.text.pos_tagging import is_english

# The prompt suite's languages, and one for each of several other scripts. With all of the model's languages,
# closely related ones would split the probability.
CANDIDATE_LANGUAGES = tuple("en es fr de it pt ru zh ja ko ar hi bn ta th el he".split())
# Short English texts reach high probabilities for other languages: "Pizza." is 0.69 Italian.
MIN_PROBABILITY = 0.95


@cache
def _load_identifier() -> LanguageIdentifier:
    # A separate instance, because `is_english` uses py3langid's global one with every language.
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(CANDIDATE_LANGUAGES)
    return identifier


def detect_language(text: str) -> str | None:
    """Return the ISO 639-1 code of `text`, one of `CANDIDATE_LANGUAGES`, or None if it is uncertain."""
    if not any(map(str.isalpha, text)):
        return None
    language, probability = _load_identifier().classify(text)
    # The classifier is confident that a list of loanwords, such as "pizza, pasta, salami", is not English.
    if probability < MIN_PROBABILITY or (language != "en" and is_english(text)):
        return None
    return language
