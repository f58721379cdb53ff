"""Strict parser for English answers to yes/no questions."""

import re

_REASONING_START = re.compile(r"<(?:think|thinking|reasoning)>|\[think\]|◁think▷", re.I)
_REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>|\[/think\]|◁/think▷", re.I)
_MARKUP = re.compile(r"<[^<>]*>|\\boxed|\\text|[*_`#\"“”{}$]")
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])\s+|\s*\n\s*")
# "No" must end its clause: "No idea" and "No one can tell" are not denials.
_EXPLICIT_ANSWER = re.compile(
    r"(?:^|\banswer(?: is:?|:) ?)"
    r"(yes(?=$|[^\w/?'-])(?! (?:or|and) no\b)|no(?=$|[.,!;:]| ?[–—(]| - | (?:there|it|i)\b))"
)
_UNCERTAINTY = re.compile(
    r"\b(?:maybe|perhaps|possibly|probably|might|may|could be|unclear|unsure|uncertain|whether|if"
    r"|not (?:\w+ )?(?:sure|certain|clear)|(?:do not|cannot) know"
    r"|no (?:way|idea|clue|comment|answer|access|information)|no one (?:can|knows)"
    r"|(?:cannot|unable to|not able to|hard to|difficult to|impossible to|not possible to) (?:\w+ )?"
    r"(?:tell|say|determine|confirm|help|assist|answer|identify|provide|view|process|analy[sz]e)"
    r"|(?:no|see|see an|see any|see the|have an) (?:image|picture|photo)s?"
    r"(?=[.,!]|$| (?:was|is|has been|attached|provided|here|in your)\b))\b"
)
_PREAMBLE = r"(?:(?:in|based on|from|looking at) (?:the|this) (?:\w+ )?(?:image|picture|photo),? )?"
_DENIAL = re.compile(
    _PREAMBLE + r"(?:there (?:is|are) (?:no|not)\b|there (?:does not |do not )(?:appear|seem) to be\b"
    r"|there (?:appears?|seems?) to be no\b|i (?:do not|cannot) (?:see|find)\b|i (?:can )?see no\b"
    r"|(?:the|this) (?:image|picture|photo) (?:does not (?:show|contain|have)|(?:shows|contains|has) no)\b"
    r"|no [\w -]+ (?:visible|present|seen|shown)\b"
    r"|(?:the|an?) [\w -]+ (?:is|are) not (?:visible|present|shown)\b|nope\b)"
)
_AFFIRMATION = re.compile(
    _PREAMBLE + r"(?:(?:there (?:is|are)|i (?:can )?see) (?:an?|one|two|three|several|some|many)\b|yeah|yep)"
)
_NEGATION = re.compile(r"\b(?:no|not|cannot|never|none|without)\b")
_CONTRAST = re.compile(r"\b(?:but|however|although|though|except|instead|rather|only|other than)\b")


def strip_reasoning(text: str) -> str:
    """Return the text after the reasoning block, which is empty if the block is not closed."""
    # A chat template may open the block in the prompt, so a closing tag can appear alone.
    return _REASONING_START.split(_REASONING_END.split(text)[-1])[0].strip()


def _split_sentences(text: str) -> list[str]:
    text = _MARKUP.sub("", strip_reasoning(text)).lower().replace("’", "'")
    text = re.sub(r"\bcan't|\bcan not\b", "cannot", text).replace("n't", " not")
    text = text.replace("there's", "there is")
    return [sentence for part in _SENTENCE_BOUNDARY.split(text) if (sentence := part.strip(" '"))]


def parse_yes_no(text: str) -> bool | None:
    """Return True for a clear yes, False for a clear no, and None for any other text.

    Refusals, hedges, contradictions and unfinished reasoning are None. The question is not known here, so
    "There is a chair" is True whichever object it was about.
    """
    sentences = _split_sentences(text)
    if not sentences:
        return None
    matches = [(match, sentence) for sentence in sentences if (match := _EXPLICIT_ANSWER.search(sentence))]
    if matches:
        match, sentence = matches[0]
        explanation = sentence[match.end() :].lstrip(" ,;:-–—")
        is_yes = match[1] == "yes"
        is_contradicted = len({other[1] for other, _ in matches}) > 1 or (
            is_yes and _DENIAL.match(explanation)
        )
        return None if is_contradicted or _UNCERTAINTY.search(explanation) else is_yes
    first_sentence = sentences[0]
    if first_sentence.endswith("?") or any(map(_UNCERTAINTY.search, sentences)):
        return None
    if _DENIAL.match(first_sentence):
        return False
    is_qualified = _CONTRAST.search(first_sentence) or any(map(_NEGATION.search, sentences))
    return True if _AFFIRMATION.match(first_sentence) and not is_qualified else None
