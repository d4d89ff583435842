import datetime
from collections import defaultdict

import pytest
import scipy.io

from carjax.inference import catalog
from carjax.inference.catalog import Entry, canonical_make, find_entry, load_catalog


def name_of(entry):
    return entry and f"{entry.make} {entry.model}"


def test_the_catalog_is_full_but_cheap_to_embed():
    assert 2000 <= len(load_catalog()) <= 2600


def test_no_name_belongs_to_two_entries():
    entries = defaultdict(set)
    for key, entry in catalog._keys_and_entries():
        entries[key].add(entry)
    assert {key: found for key, found in entries.items() if len(found) > 1} == {}
    names = [(make, model.casefold()) for entry in load_catalog() for make, model in entry.names]
    assert len(set(names)) == len(names)
    lines = sum(len(models.splitlines()) for models in catalog._read_file()["models"].values())
    assert len(load_catalog()) == lines


def test_every_name_finds_its_own_entry():
    for entry, variants in catalog._variants_by_entry().items():
        assert canonical_make(entry.make) == entry.make
        for make, model in (*entry.names, *variants):
            assert find_entry(make, model) == entry
            assert find_entry(None, f"2012 {make} {model}".upper().replace(" ", "_")) == entry
            assert find_entry(make, f"{make} {model} 2012") == entry


def test_every_alias_is_of_one_make_that_has_models():
    makes = {make for entry in load_catalog() for make, _ in entry.names}
    for make, aliases in catalog._read_file()["aliases"].items():
        assert make in makes
        assert {canonical_make(alias) for alias in aliases} == {make}


def test_years_are_sane_and_mostly_known():
    spans = [entry.years for entry in load_catalog() if entry.years]
    next_year = datetime.date.today().year + 1
    assert all(1900 <= first <= (last or next_year) <= next_year for first, last in spans)
    assert len(spans) > 0.9 * len(load_catalog())


@pytest.mark.parametrize(
    ("line", "entry", "variants"),
    [
        ("Fit", Entry("Honda", "Fit"), ()),
        ("1.8 rare", Entry("Honda", "1.8", rare=True), ()),
        ("P-NUT (2009) rare", Entry("Honda", "P-NUT", (2009, 2009), rare=True), ()),
        ("S2000 (1999-2009) ~ AP1", Entry("Honda", "S2000", (1999, 2009)), (("Honda", "AP1"),)),
        (
            "Fit (2001-) = Jazz, Everus: S1",
            Entry("Honda", "Fit", (2001, None), (("Honda", "Jazz"), ("Everus", "S1"))),
            (),
        ),
    ],
)
def test_a_line_is_parsed(line, entry, variants):
    assert catalog._parse_line("Honda", line) == (entry, variants)


@pytest.mark.parametrize("line", ["", "Fit (01-09)", "Fit = Jazz (2001-)", "Fit ~ GK = Jazz"])
def test_a_malformed_line_is_refused(line):
    with pytest.raises(ValueError, match="malformed line under Honda"):
        catalog._parse_line("Honda", line)


@pytest.mark.parametrize(
    ("make", "model", "expected"),
    [
        # Case, accents, punctuation and spacing.
        ("CITROEN", " c-elysee ", "Citroën C-Elysée"),
        ("S\u030ckoda", "Octavia", "Škoda Octavia"),
        ("Honda", "CRV", "Honda CR-V"),
        ("Chrysler", "Town and Country", "Chrysler Town & Country"),
        (None, "FordFocus", "Ford Focus"),
        (None, "peugeot306_new", "Peugeot 306"),
        # Aliases, market names, and where the make is.
        ("VW", "Volkswagen Polo", "Volkswagen Polo"),
        ("Benz", "C200", "Mercedes-Benz C-Class"),
        ("Audi", "Audi Q5", "Audi Q5"),
        ("Alfa", "Romeo 147", "Alfa Romeo 147"),
        ("Mazda", "Mazda6", "Mazda 6"),
        (None, "vauxhall_astra_new", "Opel Astra"),
        ("Holden", "Astra", "Opel Astra"),
        ("Honda", "Jazz", "Honda Fit"),
        # Trims and body styles merge, and distinct models do not.
        (None, "Audi S4 Sedan", "Audi S4"),
        ("Chevy", "Silverado 1500 Extended Cab", "Chevrolet Silverado"),
        (None, "BMW 3 Series Wagon", "BMW 3 Series"),
        ("BMW", "320i", "BMW 3 Series"),
        ("BMW", "M3 Coupe", "BMW M3"),
        ("Ford", "Focus Sedan", "Ford Focus"),
        ("Ford", "Focus C-Max", "Ford C-Max"),
        ("Toyota", "Corolla Cross", "Toyota Corolla Cross"),
        ("Land Rover", "Range Rover Sport HSE", "Land Rover Range Rover Sport"),
        ("Mazda", "3 2.3", "Mazda 3"),
        (None, "mazda.3.2012", "Mazda 3"),
        # Years, and models that look like them.
        (None, "2012 Ford Focus", "Ford Focus"),
        ("Ford", "2012 Focus", "Ford Focus"),
        ("BMW", "2002 M3", "BMW M3"),
        ("BMW", "2002", "BMW 2002"),
        (None, "2015 Peugeot 2008 GT", "Peugeot 2008"),
        # No make.
        (None, "Corolla", "Toyota Corolla"),
        ("", "2012 corolla sedan", "Toyota Corolla"),
        (None, "S2000", "Honda S2000"),
        (None, "Jazz", "Honda Fit"),
        (None, "Range Rover", "Land Rover Range Rover"),
        (None, "Mustang", "Ford Mustang"),
    ],
)
def test_a_class_finds_its_entry(make, model, expected):
    assert name_of(find_entry(make, model)) == expected


@pytest.mark.parametrize(
    ("make", "model"),
    [
        ("Ford", "Corolla"),  # Another make's model.
        ("Audi", "BMW X5"),
        ("Acme", "Corolla"),
        ("Ford", "Kangaroo"),  # `Ka` does not end at a word boundary.
        ("Audi", "A45"),
        ("Ford", "2012"),
        ("Volvo", "estate"),
        (None, "Sierra"),  # Both a Ford and a GMC.
        (None, "golf cart"),
        (None, "Genesis"),
        (None, "convertible"),
        (None, "106"),
        (None, "Z"),
        (None, "轿车"),
        (None, ""),
    ],
)
def test_a_doubtful_class_finds_nothing(make, model):
    assert find_entry(make, model) is None


def test_makes_are_spelled_as_in_the_catalog():
    typed = ["vw", "Chevy ", "MERCEDES", "Vauxhall", "skoda", "LAND-ROVER", "Mustang", ""]
    expected = ["Volkswagen", "Chevrolet", "Mercedes-Benz", "Opel", "Škoda", "Land Rover"]
    assert list(map(canonical_make, typed)) == [*expected, None, None]


def test_every_stanford_class_finds_an_entry_of_its_make(real):
    path = real / "annotations/stanford_cars/kaggle_by_classes_folder/names.csv"
    names = path.read_text().splitlines()
    assert len(names) == 196
    for name in names:
        entry = find_entry(None, name)
        assert entry, name
        assert any(name.lower().startswith(f"{make.lower()} ") for make, _ in entry.names), name


def test_compcars_is_covered(real):
    root = real / "compcars_full/data"
    table = scipy.io.loadmat(root / "misc/make_model_name.mat", squeeze_me=True)
    # Only the folders, image/MAKE/MODEL, say which make a model belongs to.
    found = defaultdict(list)
    for folder in root.glob("image/*/*"):
        make_id, model_id = int(folder.parent.name), int(folder.name)
        make, model = table["make_names"][make_id - 1], table["model_names"][model_id - 1]
        found[make_id].append(find_entry(make, model) is not None)
    assert (len(found), sum(map(len, found.values()))) == (163, 1716)
    assert all(map(any, found.values()))
    assert sum(map(sum, found.values())) >= 0.95 * 1716
    # CompCars calls Yema "Mustang", which is no alias because everyone else means the Ford.
    assert [make for make in table["make_names"] if not canonical_make(make)] == ["Mustang"]


def test_every_car_park_class_finds_an_entry(real):
    classes = [folder.name for folder in (real / "car_park").iterdir() if folder.is_dir()]
    assert len(classes) == 27
    assert [name for name in classes if not find_entry(None, name)] == []
