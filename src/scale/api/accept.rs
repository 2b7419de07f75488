//! Content negotiation. Everything is JSON; the choice is which kind of object to send.

use http::StatusCode;
use mediatype::{MediaType, MediaTypeList};

use crate::runtime::http::StatusError;

/// The variants that have one hold an API version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Plain,
    Table(&'static str),
    Metadata(&'static str),
    MetadataList(&'static str),
    Discovery(&'static str),
}

const META: &str = "meta.k8s.io/v1";
const META_BETA: &str = "meta.k8s.io/v1beta1";
pub const DISCOVERY: &str = "apidiscovery.k8s.io/v2";

pub const OBJECT: &[Form] = &[
    Form::Plain,
    Form::Table(META),
    Form::Table(META_BETA),
    Form::Metadata(META),
    Form::Metadata(META_BETA),
];
pub const LIST: &[Form] = &[
    Form::Plain,
    Form::Table(META),
    Form::Table(META_BETA),
    Form::MetadataList(META),
    Form::MetadataList(META_BETA),
];

/// The first of the highest-ranked clauses that can be met.
pub fn choose(header: &[u8], offered: &[Form]) -> Result<Form, StatusError> {
    let header = String::from_utf8_lossy(header);
    if header.trim().is_empty() {
        return Ok(Form::Plain);
    }
    let mut best = (0.0, None);
    for clause in MediaTypeList::new(&header).flatten() {
        let quality = parameter(&clause, "q").parse::<f32>().unwrap_or(1.0);
        if let Some(form) = offered
            .iter()
            .find(|form| quality > best.0 && form.meets(&clause))
        {
            best = (quality, Some(*form));
        }
    }
    best.1.ok_or_else(|| {
        StatusError::new(
            StatusCode::NOT_ACCEPTABLE,
            "only the following media types are accepted: application/json",
        )
    })
}

impl Form {
    fn meets(self, clause: &MediaType) -> bool {
        let (kind, api_version) = match self {
            Self::Plain => ("", "/"),
            Self::Table(version) => ("Table", version),
            Self::Metadata(version) => ("PartialObjectMetadata", version),
            Self::MetadataList(version) => ("PartialObjectMetadataList", version),
            Self::Discovery(version) => ("APIGroupDiscoveryList", version),
        };
        (clause.ty == "application" || clause.ty == "*")
            && (clause.subty == "json" || clause.subty == "*")
            && clause.suffix.is_none()
            && parameter(clause, "as") == kind
            && api_version.split_once('/') == Some((parameter(clause, "g"), parameter(clause, "v")))
    }
}

fn parameter<'a>(clause: &MediaType<'a>, name: &str) -> &'a str {
    clause
        .params
        .iter()
        .find(|(key, _)| *key == name)
        .map_or("", |(_, value)| value.as_str().trim_matches('"'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::tests::jumbles;

    #[test]
    fn clauses_are_ranked_by_quality_and_then_by_order() {
        let table = "application/json;as=Table;v=v1;g=meta.k8s.io";
        for (header, form) in [
            (String::new(), Some(Form::Plain)),
            (
                "application/vnd.kubernetes.protobuf, */*".into(),
                Some(Form::Plain),
            ),
            (format!("{table},application/json"), Some(Form::Table(META))),
            (format!("{table};q=0.5,application/json"), Some(Form::Plain)),
            ("application/json;q=0".into(), None),
            ("application/json;as=Table;v=v9;g=meta.k8s.io".into(), None),
            (
                "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io".into(),
                None,
            ),
            ("text/html".into(), None),
        ] {
            assert_eq!(choose(header.as_bytes(), OBJECT).ok(), form, "{header}");
        }
    }

    #[test]
    fn any_header_gets_an_offered_form_or_a_406() {
        let pieces = [
            "application/json",
            "*/*",
            ",",
            ";",
            "\"",
            ";q=",
            "NaN",
            "0.5",
            ";as=Table;v=v1;g=meta.k8s.io",
            " ",
        ];
        for header in jumbles(&pieces) {
            let chosen = choose(header.as_bytes(), LIST);
            assert!(
                chosen.map_or_else(|failure| failure.code() == 406, |form| LIST.contains(&form)),
                "{header:?}"
            );
        }
    }
}
