//! File sources, as pipelines and spreadsheets write them. None of this needs a service.

use std::io::Write;
use std::sync::Mutex;

use polars_arrow::array::{Array, PrimitiveArray, Utf8ViewArray};
use polars_arrow::datatypes::{ArrowDataType, ArrowSchema, Field, TimeUnit};
use polars_arrow::record_batch::RecordBatchT;
use polars_parquet::write::{
    CompressionOptions, Encoding, FileWriter, StatisticsOptions, Version, WriteOptions, row_group_iter,
};
use segmill::error::{Kind, Result};
use segmill::job::Job;
use segmill::source::{Batch, Reading, Scope};
use segmill::transform::{Cell, Stored};

use crate::support::{HOUR_MILLIS, PRICES_JOB, RUNTIME, Scene};

const CLEAN: &str =
    "at,sku,price\n2026-03-01 10:00,\"tea, green\",1234.5\n2026-03-01 10:30,\"\",\n2026-03-01 10:45,,0.07\n";
const ROWS: [&str; 3] = ["0 \"tea, green\" 123450", "30 \"\" null", "45 null 7"];

/// Each row as its minute, SKU and price, then its op if the job has one.
fn read(settings: &str, name: &str, content: impl AsRef<[u8]>) -> Result<Vec<String>> {
    let upsert =
        if settings.contains("dms") || settings.contains("op =") { "mode = 'upsert'\nkey = 'sku'\n" } else { "" };
    let job = PRICES_JOB.replace("database = \"lite\"\ntable = \"prices\"", &format!("files = 'in'\n{settings}"));
    let scene = Scene::new(&format!("{upsert}{job}"));
    scene.write(&format!("in/{name}"), content);
    scene.write("in/_SUCCESS", "not data");
    let (job, rows, _inside) = (Job::load(&scene.save(), None)?, Mutex::new(Vec::new()), RUNTIME.enter());
    let keep = |Batch { frame, .. }: Batch| {
        let stored = Stored::new(&job.schema, &frame, None)?;
        let show = |row: usize| {
            let cell = |field: usize| match stored.columns[field].cell(row) {
                Cell::Long(time) if field == 0 => ((time - HOUR_MILLIS) / 60_000).to_string(),
                Cell::Long(value) => value.to_string(),
                Cell::String(text) => format!("{text:?}"),
                _ => "null".to_owned(),
            };
            let op =
                frame.columns().get(3).map(|ops| [" I", " U", " D"][ops.i64().unwrap().get(row).unwrap() as usize]);
            [0, 2, 3].map(cell).join(" ") + op.unwrap_or_default()
        };
        rows.lock().unwrap().extend((0..stored.rows()).map(show));
        Ok(())
    };
    Reading::open(&job, Scope::All, 1 << 30)?.read(&|feed| feed(&mut &keep))?;
    Ok(rows.into_inner().unwrap())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn parquet(compression: CompressionOptions) -> FileWriter<Vec<u8>> {
    let times =
        PrimitiveArray::from_vec([0, 30, 45].map(|minute| (HOUR_MILLIS + minute * 60_000) * 1_000_000).to_vec());
    let arrays: Vec<Box<dyn Array>> = vec![
        PrimitiveArray::from([Some(1_234_500i128), None, Some(70)]).to(ArrowDataType::Decimal(9, 3)).boxed(),
        times.to(ArrowDataType::Timestamp(TimeUnit::Nanosecond, Some("+00:00".into()))).boxed(),
        Utf8ViewArray::from_slice([Some("tea, green"), Some(""), None]).boxed(),
    ];
    let schema: ArrowSchema = ["Price", "at", "sku"]
        .iter()
        .zip(&arrays)
        .map(|(&name, array)| Field::new(name.into(), array.dtype().clone(), true))
        .collect();
    let options = WriteOptions {
        statistics: StatisticsOptions::empty(),
        version: Version::V2,
        compression,
        data_page_size: None,
    };
    let mut writer = FileWriter::try_new(Vec::new(), schema.clone(), options).unwrap();
    let batch = RecordBatchT::new(3, schema.into(), arrays);
    let types = writer.parquet_schema().fields().to_vec();
    writer.write(3, row_group_iter(batch, vec![vec![Encoding::Plain]; 3].into(), types, options)).unwrap();
    writer.end(None).unwrap();
    writer
}

#[test]
fn every_way_to_save_the_same_rows_reads_the_same() {
    let spreadsheet = "\u{feff}Price list;;;\r\n;;;\r\n Price ;AT;Sku;Note\r\n1.234,50;1 March 2026 10:00;tea, green;\r\n\r\n\
                       ;2026/03/01 10:30:00;\"\";\"two\r\nlines\"\r\n0,07;2026-03-01T10:45Z;;\r\n;;;";
    let json = r#"{"at": "2026-03-01 10:00", "sku": "tea, \u0067reen", "price": 1.2345e3, "more": {"a": [1]}}

                  {"sku": "", "at": "2026-03-01 10:30"}
                  {"at": "2026-03-01 10:45", "sku": null, "price": "0.07"}"#;
    let utf16: Vec<u8> =
        format!("\u{feff}{}", CLEAN.replace("tea, ", "tea_").replace(',', "\t").replace("tea_", "tea, "))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
    let snappy = parquet(CompressionOptions::Snappy).into_inner();
    let plain = [
        CLEAN.into(),
        spreadsheet.into(),
        CLEAN.replace('\n', "\r").into(),
        CLEAN.replace(',', ", ").replace("tea,  ", "tea, ").into(),
        utf16,
        json.into(),
        snappy,
        parquet(CompressionOptions::Zstd(None)).into_inner(),
    ];
    for (number, content) in plain.iter().enumerate() {
        assert_eq!(read("", "part-0", content).unwrap(), ROWS, "file {number}");
        assert_eq!(read("", "part-0", gzip(content)).unwrap(), ROWS, "file {number}, gzip");
    }
    assert_eq!(
        read("encoding = 'windows-1252'", "a.csv", b"at,sku,price\n2026-03-01 10:00,caf\xe9,1").unwrap(),
        ["0 \"café\" 100"]
    );
    assert_eq!(read("", "empty.csv", "").unwrap(), [""; 0]);
}

#[test]
fn bad_input_names_the_file_the_line_and_the_column() {
    let gzipped = gzip(CLEAN.as_bytes());
    for (settings, content, saying) in [
        (
            "",
            format!("{CLEAN}2026-03-01 10:50,rice\n").into_bytes(),
            &["line 5 of", "2 fields", "`price` is missing"][..],
        ),
        ("", format!("{CLEAN}\n2026-03-01 10:50,rice,4,50\n").into(), &["line 6 of", "4 fields"]),
        (
            "",
            format!("{CLEAN}2026-03-01 10:50,\"a\nb\",1\n03/01/2026,rice,1\n").into(),
            &["line 7 of", "column `at`", "03/01/2026"],
        ),
        ("", format!("{CLEAN},rice,1\n").into(), &["line 5 of", "column `at`"]),
        ("", "at,price,sku\n2026-03-01 10:00,1,\"open\n2026-03-01 10:00,1,b\n".into(), &["line 2 of", "never closed"]),
        ("", "at;sku;price\n2026-03-01 10:00;tea;1.250\n".into(), &["line 2 of", "1.250", "`decimal`"]),
        ("", b"at,sku,price\n2026-03-01 10:00,caf\xe9,1".into(), &["line 2 of", "column `sku`", "`encoding`"]),
        ("", "2026-03-01 10:00,tea,1\nat,sku,price".into(), &["line 1 of", "the header is on line 2"]),
        (
            "layout = 'dms'\nop = 'operaton'",
            "operation,at,sku,price\nD,2026-03-01,tea,1".into(),
            &["no column `operaton`"],
        ),
        ("", CLEAN.replace("price", "prize").into(), &["no column `price`", "`prize`"]),
        ("", CLEAN.replace("at,", "at,sku,").into(), &["more than one column named `sku`"]),
        ("", CLEAN.replace("at,", ",at,").into(), &["line 2 of", "the header has 4"]),
        ("", gzipped[..gzipped.len() - 9].into(), &["cannot read"]),
        ("", parquet(CompressionOptions::Snappy).into_inner()[..200].into(), &["cannot read"]),
        ("", "{\"at\": \"2026-03-01\", \"sku\": 1, \"price\": 1}\n{\"at\": ".into(), &["line 2 of", "JSON"]),
        ("", "{\"at\": \"2026-03-01\", \"sku\": 1, \"prize\": 1}".into(), &["no column `price`"]),
        (
            "op = 'op'",
            "op,at,sku,price\nI,2026-03-01,a,1\nX,2026-03-01,a,1".into(),
            &["line 3 of", "column `op`", "I, U or D"],
        ),
        ("op = 'op'", "op,at,sku,price\nD,,a,\nU,,a,1".into(), &["line 3 of", "column `at`", "needs one"]),
        ("layout = 'dms'", "U,2026-03-01,tea,1\nU,2026-03-01,tea".into(), &["line 2 of", "the first row has 4"]),
        ("layout = 'dms'", "U,2026-03-01,4.5".into(), &["line 1 of", "3 fields and no header"]),
    ] {
        let error = read(settings, "bad.csv", content).unwrap_err();
        assert!(
            error.kind == Kind::Data && saying.iter().chain(&["bad.csv"]).all(|words| error.message.contains(words)),
            "{saying:?}: {error}"
        );
    }
}

#[test]
fn dms_files_shift_no_column_and_have_one_spelling_of_null() {
    let dms = |name: &str, content: &str| read("layout = 'dms'", name, content).unwrap();
    assert_eq!(dms("LOAD0000000A.csv", "2026-03-01 10:00:00.000000,U,4.50"), ["0 \"U\" 450 I"]);
    assert_eq!(dms("LOAD00000001.csv", "I,2026-03-01 10:00,tea,4.50"), ["0 \"tea\" 450 I"]);
    assert_eq!(
        dms("2026/03/01/20260301-1.csv", "U,2026-03-01 10:00,tea,4.75\nD,,tea,"),
        ["0 \"tea\" 475 U", "null \"tea\" null D"]
    );
    let spellings = "Op,at,sku,price\nI,2026-03-01T10,\"\",\nI,2026-03-01T10,,NULL\nI,2026-03-01T10,NULL,1\nI,2026-03-01T10,\"NULL\",1";
    assert_eq!(dms("1.csv", spellings), ["0 \"\" null I", "0 \"\" null I", "0 null 100 I", "0 \"NULL\" 100 I"]);
    assert_eq!(read("op = 'op'", "gone.csv", "op,sku\nD,tea").unwrap(), ["null \"tea\" null D"]);
}

#[test]
fn a_damaged_text_file_is_read_or_refused_as_bad_data() {
    let json = r#"{"at": "2026-03-01T10:00:00.5+01:00", "sku": "t\u00e9a", "price": 12.5e-1}"#;
    let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..400 {
        let mut bytes = [CLEAN, json][round % 2].as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let (at, odd) = (random.usize(..bytes.len()), b"\"\n\r,;.-+eE9 \0\xff\xc3{");
            let more = vec![odd[random.usize(..odd.len())]; [0, 1, 1, 50][random.usize(..4)]];
            bytes.splice(at..at + random.usize(..2), more);
        }
        if let Err(error) = read("", "damaged", &bytes) {
            assert_eq!(error.kind, Kind::Data, "{}: {error}", String::from_utf8_lossy(&bytes));
            refused += 1;
        }
    }
    assert!((100..400).contains(&refused), "{refused}");
}

#[test]
fn a_long_file_that_threads_share_gives_each_row_once_and_names_its_lines() {
    let csv = |price: &str| format!("2026-03-01 10:00,\"a\nb\",{price}\n");
    let json =
        |price: &str| format!("{{\"at\": \"2026-03-01 10:00\", \"sku\": \"a\\nb\", \"price\": \"{price}\"}}\n\n");
    for (header, row) in [("at,sku,price\n", &csv as &dyn Fn(&str) -> String), ("\n", &json)] {
        let text = header.to_owned() + &String::from_iter((0..9000).map(|price| row(&price.to_string())));
        let (mut rows, mut expected) = (
            read("", "a", &text).unwrap(),
            Vec::from_iter((0..9000).map(|price| format!("0 \"a\\nb\" {}", 100 * price))),
        );
        rows.sort();
        expected.sort();
        assert_eq!(rows, expected);
        assert!(read("", "a", text + &row("x")).unwrap_err().message.contains("line 18002 of"));
    }
    let old_mac = format!("at,sku,price\r{}2026-03-01 10:00,a,x", "2026-03-01 10:00,a,NA\r".repeat(3000));
    assert!(read("", "a", old_mac).unwrap_err().message.contains("line 3002 of"));
    let late = "{\"at\": \"2026-03-01 10:00\", \"sku\": \"a\"}\n".repeat(9000);
    assert!(read("", "a", &late).unwrap_err().message.contains("no column `price`"));
    assert_eq!(read("", "a", late + &json("1")).unwrap().len(), 9001);
    let twice = "{\"at\": \"2026-03-01 10:00\", \"sku\": \"a\", \"price\": 1, \"price\": 2}";
    assert!(read("", "a", twice).unwrap_err().message.contains("more than one column named `price`"));
    assert!(
        read("", "a", "at,sku,price\n2026-03-01 10:00,a,N/A").unwrap_err().message.contains("as `null` under [source]")
    );
}
