"""Generates the text of synthetic documents: their titles, keys and values."""

import random
import string
from collections.abc import Callable
from datetime import date, timedelta
from typing import NamedTuple

LABELLED_KEY_COUNT = 4
MAX_ABSENT_KEY_COUNT = 2

type ValueGenerator = Callable[[random.Random], str]

_FIRST_NAMES = (
    "Amara Ben Carlos Dmitri Elena Farah Grace Hiro Ingrid Jamal Keiko Liam Marta Nikhil Olga Pedro Quinn "
    "Rosa Sven Tomas Uma Victor Wei Yusuf Zoe John Mary David Sarah"
).split()
_LAST_NAMES = (
    "Adeyemi Brandt Castillo Dubois Eriksen Fischer Gupta Haddad Ivanova Jensen Kowalski Lindqvist Moreau "
    "Nakamura Okafor Petrov Rossi Schmidt Tanaka Varga Whitaker Yilmaz Zhang Smith Brown Miller"
).split()
_BRANDS = (
    "Alder Bluepeak Corvex Dunmore Eastgate Fernhill Granite Harbor Ironwood Juniper Kestrel Lumen Maple "
    "Norvale Orchid Pinecrest Quarry Redfern Solway Tamarack"
).split()
_INDUSTRIES = "Supplies Foods Logistics Hardware Trading Systems Market Textiles Bakery Motors".split()
_CITIES = (
    "Lisbon Osaka Denver Nairobi Tallinn Lyon Perth Calgary Porto Leeds Austin Gdansk Cusco Penang Bergen "
    "Turin Ghent Pune Boston London"
).split()
_DEPARTMENTS = "Finance Research Security Marketing Legal Radiology Purchasing Engineering Support".split()
_OCCUPATIONS = "Analyst Technician Nurse Architect Supervisor Chemist Driver Accountant Designer".split()
_DATE_FORMATS = ("%d/%m/%Y", "%Y-%m-%d", "%m/%d/%y", "%d %b %Y", "%b %d, %Y", "%d.%m.%Y")
_DISTRACTORS = (
    "Thank you for your business",
    "Please keep this copy",
    "Terms and conditions apply",
    "Not transferable",
    "For office use only",
    "Page 1 of #",
    "Rev. #.#",
    "Printed by terminal ##",
    "Batch ####-##",
    "Valid for ## days",
)


def _fill_pattern(pattern: str, rng: random.Random) -> str:
    """Replace each `#` with a digit, each `%` with a nonzero digit and each `?` with a capital letter."""
    alphabets = {"#": string.digits, "%": string.digits[1:], "?": string.ascii_uppercase}
    return "".join(rng.choice(alphabets.get(character, character)) for character in pattern)


def _create_pattern_generator(*patterns: str) -> ValueGenerator:
    return lambda rng: _fill_pattern(rng.choice(patterns), rng)


def _create_word_generator(*vocabularies: list[str]) -> ValueGenerator:
    return lambda rng: " ".join(map(rng.choice, vocabularies))


def _generate_date(rng: random.Random) -> str:
    return (date(2012, 1, 1) + timedelta(rng.randrange(5000))).strftime(rng.choice(_DATE_FORMATS))


def _generate_time(rng: random.Random) -> str:
    return f"{rng.randrange(24):02}:{rng.randrange(60):02}"


def _generate_amount(rng: random.Random) -> str:
    return f"{rng.choice(('', '', '$', '€', '£'))}{10 ** rng.uniform(0, 3.6):,.2f}"


_PERSON = _create_word_generator(_FIRST_NAMES, _LAST_NAMES)
_COMPANY = _create_word_generator(_BRANDS, _INDUSTRIES)
_CITY = _create_word_generator(_CITIES)
_CODE = _create_pattern_generator("%#####", "??-####", "?#######", "%###-###", "??#?##")
_PHONE = _create_pattern_generator("(%##) 555-####", "%##-555-####", "0%-#### ####")
# The generator of each key's value, by document title.
DOCUMENT_TYPES: dict[str, dict[str, ValueGenerator]] = {
    "Invoice": {
        "vendor": _COMPANY,
        "invoice number": _CODE,
        "customer": _PERSON,
        "invoice date": _generate_date,
        "due date": _generate_date,
        "order number": _CODE,
        "tax": _generate_amount,
        "amount due": _generate_amount,
    },
    "Receipt": {
        "store name": _COMPANY,
        "phone": _PHONE,
        "receipt number": _CODE,
        "date": _generate_date,
        "time": _generate_time,
        "cashier": _PERSON,
        "discount": _generate_amount,
        "total": _generate_amount,
    },
    "Ticket": {
        "passenger": _PERSON,
        "booking code": _CODE,
        "origin": _CITY,
        "destination": _CITY,
        "date": _generate_date,
        "departure time": _generate_time,
        "seat": _create_pattern_generator("%?", "%#?"),
        "price": _generate_amount,
    },
    "Staff badge": {
        "company": _COMPANY,
        "name": _PERSON,
        "job title": _create_word_generator(_OCCUPATIONS),
        "department": _create_word_generator(_DEPARTMENTS),
        "employee ID": _CODE,
        "room": _create_pattern_generator("%##", "?-%#"),
        "phone": _PHONE,
        "expiry date": _generate_date,
    },
    "Shipping label": {
        "sender": _COMPANY,
        "recipient": _PERSON,
        "city": _CITY,
        "postal code": _create_pattern_generator("%####", "??% #??"),
        "phone": _PHONE,
        "tracking number": _create_pattern_generator("??#########", "%### #### ####"),
        "weight": _create_pattern_generator("%.# kg", "%#.# lb"),
        "ship date": _generate_date,
    },
    "Registration form": {
        "full name": _PERSON,
        "date of birth": _generate_date,
        "city": _CITY,
        "phone number": _PHONE,
        "occupation": _create_word_generator(_OCCUPATIONS),
        "employer": _COMPANY,
        "member number": _CODE,
        "fee": _generate_amount,
    },
}


class DocumentContent(NamedTuple):
    title: str
    # The keys and values to print, in order. Some are not in `labels`.
    printed_fields: dict[str, str]
    distractor_lines: list[str]
    # The keys to extract. A key whose value is None is not printed.
    labels: dict[str, str | None]


def generate_document_content(rng: random.Random) -> DocumentContent:
    """Return a document with LABELLED_KEY_COUNT labels, of which up to MAX_ABSENT_KEY_COUNT are absent."""
    title, generators = rng.choice(list(DOCUMENT_TYPES.items()))
    keys = rng.sample(list(generators), LABELLED_KEY_COUNT + rng.randint(0, 3))
    labelled_keys = keys[:LABELLED_KEY_COUNT]
    absent_keys = rng.sample(labelled_keys, rng.randint(0, MAX_ABSENT_KEY_COUNT))
    printed_fields = {
        key: generate_value(rng)
        for key, generate_value in generators.items()
        if key in keys and key not in absent_keys
    }
    distractor_lines = [_fill_pattern(line, rng) for line in rng.sample(_DISTRACTORS, rng.randint(1, 3))]
    labels = {key: printed_fields.get(key) for key in labelled_keys}
    return DocumentContent(title, printed_fields, distractor_lines, labels)
