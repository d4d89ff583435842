"""Decides what a column means from its header and from `data.columns`."""

import re
from collections.abc import Collection, Iterable

from carjax.errors import CarjaxError

# The headers of each meaning, the preferred first. Case, spaces and punctuation do not count.
SYNONYMS = {
    "image": "imagepath imagefile imagename file filename filepath path photo imagefilename"
    " imagefilepath img imgpath imgfile imgname photopath photofile photoname picture fname",
    "make": "brand manufacturer maker",
    "model": "",
    "class": "label makemodel makemodelyear",
    "year": "modelyear yearofmanufacture manufactureyear productionyear",
    "color": "colour exteriorcolor exteriorcolour paintcolor bodycolor",
    "viewpoint": "view",
    "part": "",
    "split": "",
    "max_speed": "maximumspeed",
    "displacement": "",
    "doors": "",
    "seats": "",
    "type": "",
    "vin": "vinnumber vinno vincode vehicleidentificationnumber chassisnumber chassisno",
    "plate": "licenseplate licenceplate numberplate platenumber plateno licenseplatenumber"
    " licenceplatenumber registrationnumber registrationplate regno regnumber registration reg",
    "vehicle_id": "carid vehiclenumber stocknumber stockno stockid",
    "listing": "listingid listingnumber listingno listingurl adid advid advertid",
}
# These are also written as in `Car Make` or `Model Name`.
AFFIXED = ("image", "make", "model", "class", "year", "color", "vin", "plate")
BOX_MEANINGS = ("box", "x1", "y1", "x2", "y2", "x", "y", "w", "h", "cx", "cy")
MEANINGS = (*SYNONYMS, *BOX_MEANINGS, "category", "number", "ignore")


def snake_case(name: str) -> str:
    """Writes both `Front-Bumper` and `front bumper` as `front_bumper`."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def plain_name(header: str) -> str:
    """Turns a header into an attribute's name: `Max speed (km/h)` becomes `max_speed`."""
    return snake_case(re.sub(r"\(.*\)", "", header))


def header_key(header: str) -> str:
    """Returns the form in which headers are compared: the plain name with no underscores."""
    return plain_name(header).replace("_", "")


def spellings(meaning: str) -> list[str]:
    """Returns the keys of the headers that have a meaning, the preferred first."""
    words = [header_key(meaning), *SYNONYMS[meaning].split()]
    if meaning not in AFFIXED:
        return words
    return [a + word + b for a in ("", "car", "vehicle") for b in ("", "name") for word in words]


def find_header(headers: Iterable[str], keys: Iterable[str]) -> str | None:
    """Returns the header that matches the earliest of `keys`, if any does."""
    by_key = {header_key(header): header for header in reversed(list(headers))}
    return next((by_key[key] for key in keys if key in by_key), None)


def parse_overrides(text: str) -> dict[str, str]:
    """Parses `data.columns`, such as `Car Make=make,Trim=ignore`, into meanings by header."""
    pair = r"([^=]+)=([^=,]+)(?:,|$)"  # A header may itself hold commas.
    if re.sub(pair, "", text).strip():
        raise CarjaxError(f'data.columns looks like "Car Make=make,Trim=ignore", not {text!r}.')
    overrides = {}
    for header, word in re.findall(pair, text):
        if (meaning := plain_name(word)) not in MEANINGS:
            raise CarjaxError(f"data.columns: {word!r} is none of {', '.join(MEANINGS)}.")
        overrides[header.strip()] = meaning
    return overrides


def match_overrides(text: str, headers: Collection[str]) -> dict[str, str]:
    """Returns the meanings in `data.columns` by the table's own headers, which must exist."""
    meanings: dict[str, str] = {}
    for name, meaning in parse_overrides(text).items():
        matches = [header for header in headers if header_key(header) == header_key(name)]
        if name in headers:
            matches = [name]
        if len(matches) != 1:
            listed = ", ".join(map(repr, headers))
            raise CarjaxError(f"data.columns names {name!r}, which is not one of {listed}.")
        if meaning in meanings.values() and meaning not in ("category", "number", "ignore"):
            raise CarjaxError(f"data.columns gives two columns the meaning {meaning}.")
        meanings[matches[0]] = meaning
    return meanings


def header_meanings(headers: Collection[str], overrides: dict[str, str]) -> dict[str, str]:
    """Adds to `overrides` the meanings that the headers state. Each goes to one column at most."""
    meanings = dict(overrides)
    for meaning in SYNONYMS:
        rivals = {"model", "class"} if meaning in ("model", "class") else {meaning}
        free = [header for header in headers if header not in meanings]
        header = find_header(free, spellings(meaning))
        if header is not None and rivals.isdisjoint(meanings.values()):
            meanings[header] = meaning
    return meanings
