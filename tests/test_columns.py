import json
import logging

import openpyxl
import polars as pl
import pytest
from user_files import load, read, write_photos, write_table

from carjax import CarjaxError
from carjax.data.table import BOX, attribute_columns, examples


def test_the_reading_of_every_column_is_kept_and_logged_safely(tmp_path, caplog):
    header = "Car Make,Model Name,Set,ID,Licence Plate,Price (EUR),Trim\x1b[2J,left,top,w,h"
    with caplog.at_level(logging.INFO, "carjax"):
        dataset = read(write_table(tmp_path, header, "Audi,A4,Test,7,ab-12 cde,9.5,S,1,2,30,40"))
    assert dataset.summary()["reading"] == {
        "image": "image",
        "Car Make": "make",
        "Model Name": "model",
        "Set": "split",
        "ID": "ignored",
        "Licence Plate": "plate",
        "Price (EUR)": "attribute price (numbers)",
        "Trim\x1b[2J": "attribute trim_2j (categories)",
        **dict.fromkeys(("left", "top", "w", "h"), "box (xywh)"),
    }
    assert dataset.table.select("make", "model", "split", "plate", "price", *BOX).row(0) == (
        ("Audi", "A4", "test", "AB12CDE", 9.5, 1, 2, 31, 42)
    )
    assert "'Car Make': make" in caplog.text
    assert "\x1b" not in "".join(caplog.messages)


def test_data_columns_overrides_the_headers(tmp_path):
    write_photos(tmp_path, "a.jpg")
    (file := tmp_path / "t.csv").write_text(
        'Foto,Marke,make,Trim,view,zip,"at (a, b)",gears\na.jpg,Audi,x,S,top,1.5,1 2 3 4,6'
    )
    columns = "foto=image, Marke=make,Trim=ignore,view=category,zip=category,at (a, b)=box"
    table = read(file, columns=f"{columns},gears=number", box_format="xywh").table
    assert table.select("make", "x2", *attribute_columns(table)).row(0, named=True) == (
        {"make": "Audi", "x2": 4, "user_make": "x", "view": "top", "zip": "1.5", "gears": 6}
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"columns": "Trim=ignore"}, "'Trim', which is not one of 'image', 'a', 'b'"),
        ({"columns": "a=marque"}, "'marque' is none of image, make"),
        ({"columns": "a"}, "looks like"),
        ({"columns": "a=make,b=make"}, "two columns"),
        ({"columns": "a=cx"}, "part of a box"),
        ({"box_format": "xywh"}, "no column is a box"),
        ({"folders": "make"}, "data.folders has no effect"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(tmp_path, data, message):
    with pytest.raises(CarjaxError, match=message):
        read(write_table(tmp_path, "a,b", "1,2"), **data)


@pytest.mark.parametrize("data", [{"columns": "a=make"}, {"box_format": "xywh"}])
def test_a_source_with_a_fixed_layout_refuses_overrides(sample, data):
    with pytest.raises(CarjaxError, match="no effect on the compcars"):
        read(sample, config="compcars_parts", **data)


def test_a_users_columns_never_collide_with_carjaxs(tmp_path):
    header = "x1,y1,x2,y2,Width (cm),height,row,level,error,name,group,tree,other,^x$,*"
    table = load(
        write_table(tmp_path, header, "100,80,500,400,170.5,140.5,a,b,c,d,VW,e,f,g,h")
    ).table
    assert table.select(*BOX, "width").row(0) == (100, 80, 500, 400, 170.5)
    assert attribute_columns(table) == [
        *("width", "height", "row", "level", "error", "name"),
        *("user_group", "user_tree", "user_other", "x"),
    ]
    of_plugin = examples(pl.DataFrame({"image": "a", "group": "VW", "tree": 1, "_row": 2}))
    assert attribute_columns(of_plugin) == ["user_group", "user_tree", "user_row"]


def test_a_loaded_table_reads_back_as_itself(tmp_path):
    table = load(write_table(tmp_path, "model,fuel,split", "A,gas,train", "B,gas,test")).table
    table.write_csv(tmp_path / "again.csv")
    assert load(tmp_path / "again.csv").table.equals(table)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("phase", ("Training", "TEST", "")),
        ("", ("train", "test", "train")),
        ("type", ("train", "test", "train")),
        ("is_test", ("0", "1", "0")),
        ("Train?", ("TRUE", "FALSE", "TRUE")),
        ("split,subset", (",train", ",test", ",train")),
    ],
)
def test_a_column_of_split_words_is_the_split(tmp_path, header, cells):
    table = read(write_table(tmp_path, header, *cells)).table
    assert (table["split"].to_list(), attribute_columns(table)) == (["train", "test", "train"], [])


def test_an_unclear_split_is_refused_and_a_train_is_a_vehicle(tmp_path):
    with pytest.raises(CarjaxError, match="line 4: 'tset'"):
        read(write_table(tmp_path, "set", "train", "test", "tset"))
    with pytest.raises(CarjaxError, match="'a' or by 'b'"):
        read(file := write_table(tmp_path, "a,b", "train,test", "test,train"))
    assert read(file, columns="b=split").table["split"].to_list() == ["test", "train"]
    assert read(write_table(tmp_path, "class", "bus", "train")).table["model"][1] == "train"


def test_identities_have_one_spelling_and_no_placeholders(tmp_path):
    rows = ["wvw 123-a,0,12.0", "WVW123A,0,-1", "N/A,,12", "00000000,tbd,", "XXXXX,?,"]
    table = read(write_table(tmp_path, "VIN No.,Car ID,listing_id", *rows)).table
    assert table.select("vin", "vehicle_id", "listing").to_dict(as_series=False) == {
        "vin": ["WVW123A", "WVW123A", None, None, None],
        "vehicle_id": ["0", "0", None, None, None],
        "listing": ["12", None, "12", None, None],
    }
    assert not attribute_columns(table)
    dates = read(write_table(tmp_path, "Registration", "03/2015", "11/2019")).table
    assert attribute_columns(dates) == ["registration"]


@pytest.mark.parametrize(
    ("rows", "models"),
    [
        (("Mazda,NA,1990", "Mazda,NB,NA"), ["NA", "NB"]),
        (("Mazda,NA,1990", "BMW,E30,1990"), ["NA", "E30"]),
        (("Mazda,NA,NA", "Mazda,CX-5,2015"), [None, "CX-5"]),
        (("Audi,NA,2015", "Audi,TT,2015"), [None, "TT"]),
    ],
)
def test_na_is_a_mazda_or_unknown(tmp_path, rows, models):
    assert read(write_table(tmp_path, "make,model,year", *rows)).table["model"].to_list() == models


def test_na_among_two_letter_codes_needs_a_word_from_the_user(tmp_path):
    with pytest.raises(CarjaxError, match="'NA' under 'market' may be a code"):
        read(file := write_table(tmp_path, "market", "EU", "NA"))
    assert read(file, columns="market=category").table["market"].to_list() == ["EU", "NA"]


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (";", ("950", "11.500"), None),
        (",", ("950", "11.500"), None),
        (";", ("12.000", "11.000"), None),
        (",", ('"12,000"', '"11,000"'), None),
        (",", ("1.998", "2"), [1.998, 2]),
        (";", ("1.998", "2.5"), [1.998, 2.5]),
        (";", ("11.500", "1.200,5"), [11_500, 1_200.5]),
        (";", ("11,500", "1,200,000.5"), [11_500, 1_200_000.5]),
        (";", ("11\u00a0500,5", "1'200"), [11_500.5, 1_200]),
        (";", ("$ 9.5", "$1,200.25", "#DIV/0!"), [9.5, 1_200.25, None]),
        (",", ("\uff11.5 l", "2L"), [1.5, 2]),
        (",", ("1.5 km", "2 mi"), ["1.5 km", "2 mi"]),
    ],
)
def test_thousands_are_read_where_clear_and_else_refused(tmp_path, separator, cells, expected):
    file = write_table(tmp_path, "price", *cells, separator=separator)
    if expected:
        assert read(file).table["price"].to_list() == expected
    else:
        with pytest.raises(CarjaxError, match="may be thousands"):
            read(file)


def test_dashes_and_accents_make_no_new_class(tmp_path):
    rows = ["Škoda,CR-V,2012-2015", "Skoda,CR V,2012\u20132015", "Škoda,CR-V,2012 - 2015"]
    rows += ["\x1b[32mŠkoda\x1b[0m,CR-V.\x00,\u200b2012-2015"]
    table = read(write_table(tmp_path, "make,model,year", *rows)).table
    assert table.select("make", "model", "year").unique().rows() == [("Škoda", "CR-V", "2012-2015")]


CORNERS = (96, 120, 480, 360)


@pytest.mark.parametrize(
    ("header", "cells", "box_format"),
    [
        ("left,top,right,bottom", "96,120,480,360", ""),
        ("x0,y0,x1,y1", "96,120,480,360", ""),
        ("XMin,XMax,YMin,YMax", "0.15,0.75,0.25,0.75", ""),
        ("x,y,w,h", "96,120,384,240", ""),
        ("width,height,bbox_x,bbox_y,bbox_width,bbox_height", "640,480,96,120,384,240", ""),
        ("x_center,y_center,width,height", "0.45,0.5,0.6,0.5", ""),
        ("box", "96 120 480 360", ""),
        ('"bbox (x,y,w,h)"', '"[96, 120, 384, 240]"', ""),
        ("bbox_cxcywh", "288 240 384 240", ""),
        ("bbox", "96 120 384 240", "xywh"),
        ("bbox", "4.5e-1 .5 .6 .5", "cxcywh_normalized"),
        ("bbox", "0.25 0.15 0.75 0.75", "yxyx"),
        ("x,y,width,height", "15,25,60,50", "xywh_percent"),
    ],
)
def test_box_conventions(tmp_path, header, cells, box_format):
    table = load(write_table(tmp_path, header, cells), box_format=box_format).table
    assert table.select(BOX).row(0) == pytest.approx(CORNERS)


@pytest.mark.parametrize(
    ("header", "cells", "box_format"),
    [
        ("bbox", "96 120 480 360", ""),
        ("box (coco)", "96 120 384 240", ""),
        ("x,y,w,h", "0.45,0.5,0.6,0.5", ""),
        ("x,y,width,height", "15.5,25,60,50", ""),
        ("x1,y1,x2,y2", "600,400,3000,2280", ""),
        ("box", "300 200 100 100", ""),
        ("bbox", "300 200 600 400", "xywh"),
        ("bbox", "96 120 480 360", "xyxy_normalized"),
        ("bbox", "96 120 480 360", "corners"),
    ],
)
def test_unclear_or_misfitting_boxes_are_refused(tmp_path, header, cells, box_format):
    with pytest.raises(CarjaxError, match=r"data\.box_format"):
        load(write_table(tmp_path, header, *[cells] * 3), box_format=box_format)


def test_a_few_odd_boxes_are_clipped_or_dropped(tmp_path):
    rows = ["-9,0,650,490", "0,0,0,0", "0,0,0,0", "700,0,900,90", "96,120,480,360"]
    boxes = load(write_table(tmp_path, "x1,y1,x2,y2", *rows)).table.select(BOX).rows()
    assert boxes == [(0, 0, 640, 480), *[(None,) * 4] * 3, CORNERS]


ROWS = {
    "File": ["0.jpg", "1.jpg", "2.jpg"],
    "Brand": ["Audi", "Audi", "Peugeot"],
    "Model": ["A4", "A6", "208"],
    "Year": [2012.0, None, 2020.0],
    "subset": ["train", "test", "train"],
    "VIN": ["w 1", None, "w-2"],
    "score": [1.998, 950, 11.5],
    "bbox": [[96, 120, 384, 240], None, [1, 2, 3, 4]],
}


def test_csv_workbook_and_parquet_give_one_table(tmp_path):
    write_photos(tmp_path, *ROWS["File"])
    frame = pl.DataFrame(ROWS, strict=False)
    frame.write_parquet(tmp_path / "cars.parquet")
    flat = frame.with_columns(bbox=pl.Series([box and json.dumps(box) for box in ROWS["bbox"]]))
    flat.write_csv(tmp_path / "cars.csv")
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Cars")
    for row in [["Our cars"], [], flat.columns, *flat.rows()]:
        sheet.append(row)
    sheet.merge_cells("B4:B5")
    book.save(tmp_path / "cars.xlsx")
    first, *others = (
        read(tmp_path / f"cars.{suffix}", box_format="xywh").table
        for suffix in ("csv", "xlsx", "parquet")
    )
    assert first.select("make", "year", "split", "vin", "score", "x2").rows() == [
        ("Audi", "2012", "train", "W1", 1.998, 480),
        ("Audi", None, "test", None, 950, None),
        ("Peugeot", "2020", "train", "W2", 11.5, 4),
    ]
    assert all(table.equals(first) for table in others)


def test_sheets_are_splits_or_refused(tmp_path):
    book = openpyxl.Workbook()
    for name in ("Train", "Test"):
        for row in (["image", "model"], [f"{name}.jpg", "A4"]):
            (book[name] if name in book else book.create_sheet(name)).append(row)
    book.save(file := tmp_path / "cars.xlsx")
    assert read(file).table["split"].to_list() == ["train", "test"]
    book["Train"].title = "Old"
    book.save(file)
    with pytest.raises(CarjaxError, match="more than one table"):
        read(file)
    file.write_bytes(b"no workbook")
    with pytest.raises(CarjaxError, match="cannot be read"):
        read(file)


@pytest.mark.parametrize(
    "text",
    [
        "image,Excluded\ncars/0.jpg,yes\ncars/1.jpg,no\n",
        "image,keep\ncars/0.jpg,FALSE\ncars/1.jpg,TRUE\n",
        "rank,image,reason\n1,cars\\0.jpg,blurred\n",
        "image\n../photos/./cars/0.jpg\n",
    ],
)
def test_exclude_tables(tmp_path, text):
    root = write_photos(tmp_path / "photos", "cars/0.jpg", "cars/1.jpg", "vans/2.jpg")
    (root / "out.csv").write_text(text)
    images = load(root, exclude=root / "out.csv").table["image"].to_list()
    assert images == [f"{root}/cars/1.jpg", f"{root}/vans/2.jpg"]


def test_marks_under_an_unknown_header_are_refused(tmp_path):
    file = write_table(tmp_path, "model", "A", "B")
    (tmp_path / "out.csv").write_text("image,OK?\n0.jpg,x\n1.jpg,\n")
    with pytest.raises(CarjaxError, match="marks only some rows under 'OK"):
        load(file, exclude=tmp_path / "out.csv")
