//! What a request asks for. It is parsed once, so authorization and the handlers cannot disagree.

use http::{HeaderMap, Method, StatusCode, Uri, header};
use percent_encoding::percent_decode_str;

use super::StatusError;
use crate::names;

pub struct RequestInfo {
    /// As RBAC spells it.
    pub verb: String,
    pub target: Target,
    pub headers: HeaderMap,
    parameters: Vec<(String, String)>,
}

/// Parts that are absent are empty.
#[derive(Debug, PartialEq)]
pub enum Target {
    Path(String),
    Resource {
        namespace: String,
        resource: String,
        name: String,
        subresource: String,
    },
}

#[derive(Debug, PartialEq)]
pub enum Route<'a> {
    Document(&'a str),
    List { namespace: &'a str },
    Parent { namespace: &'a str, name: &'a str },
    Scale { namespace: &'a str, name: &'a str },
}

impl RequestInfo {
    pub fn parse(method: &Method, uri: &Uri, headers: HeaderMap) -> Result<Self, StatusError> {
        let parameters = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
            .into_owned()
            .collect();
        let mut request = Self {
            verb: String::new(),
            target: Target::parse(uri.path())?,
            headers,
            parameters,
        };
        let is_collection =
            matches!(&request.target, Target::Resource { name, .. } if name.is_empty());
        let verb = match (&request.target, method.as_str()) {
            (Target::Resource { .. }, "GET" | "HEAD")
                if is_collection && request.is_set("watch") =>
            {
                "watch"
            }
            (Target::Resource { .. }, "GET" | "HEAD") if is_collection => "list",
            (Target::Resource { .. }, "DELETE") if is_collection => "deletecollection",
            (Target::Resource { .. }, "POST") => "create",
            (Target::Resource { .. }, "PUT") => "update",
            (_, "HEAD") => "get",
            (_, method) => method,
        };
        request.verb = verb.to_lowercase();
        Ok(request)
    }

    /// The first value, or an empty one.
    pub fn parameter(&self, name: &str) -> &str {
        self.parameters
            .iter()
            .find(|(key, _)| key == name)
            .map_or("", |(_, value)| value)
    }

    fn is_set(&self, flag: &str) -> bool {
        let given = self.parameters.iter().find(|(key, _)| key == flag);
        given.is_some_and(|(_, value)| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn accept(&self) -> &[u8] {
        self.headers
            .get(header::ACCEPT)
            .map_or(b"", |value| value.as_bytes())
    }

    pub fn limit(&self) -> Result<Option<u32>, StatusError> {
        match self.parameter("limit") {
            "" => Ok(None),
            text => match text.parse::<i64>() {
                Ok(limit) => Ok(u32::try_from(limit).ok().filter(|limit| *limit > 0)),
                Err(_) => Err(StatusError::new(
                    StatusCode::BAD_REQUEST,
                    format!("limit must be a whole number, not {text:?}"),
                )),
            },
        }
    }

    /// The one value that the field selector of a list allows for a field, or an empty one.
    pub fn selected(&self, field: &str) -> &str {
        let selector = self.parameter("fieldSelector");
        let value = selector
            .split(',')
            .find_map(|term| term.strip_prefix(field)?.strip_prefix('='));
        let value = value.map_or("", |value| value.strip_prefix('=').unwrap_or(value));
        let is_list = ["list", "watch"].contains(&self.verb.as_str());
        if is_list && !selector.contains('\\') && is_segment(value) {
            value
        } else {
            ""
        }
    }

    pub fn route(&self) -> Result<Route<'_>, StatusError> {
        let (namespace, resource, name, subresource) = match &self.target {
            Target::Path(path) if self.verb == "get" => return Ok(Route::Document(path)),
            Target::Path(_) => {
                return Err(StatusError::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "this path can only be read",
                ));
            }
            Target::Resource {
                namespace,
                resource,
                name,
                subresource,
            } => (namespace, resource, name, subresource),
        };
        let route = match (resource.as_str(), name.as_str(), subresource.as_str()) {
            (names::RESOURCE, "", "") => Route::List { namespace },
            (names::RESOURCE, name, "") if !namespace.is_empty() => {
                Route::Parent { namespace, name }
            }
            (names::RESOURCE, name, "scale") if !namespace.is_empty() => {
                Route::Scale { namespace, name }
            }
            _ => return Err(StatusError::no_such_path()),
        };
        let refusal = match self.verb.as_str() {
            "get" | "list" => return Ok(route),
            "watch" => "cannot be watched; watch daemonsets.apps instead",
            _ => {
                "is a read-only view. A DaemonSet runs one pod on each node that its nodeSelector, affinity and \
                 tolerations admit; to change its size, change those in daemonsets.apps, or change the nodes"
            }
        };
        Err(StatusError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            format!("{resource}.{} {refusal}", names::GROUP),
        )
        .about(resource, name))
    }
}

impl Target {
    fn parse(path: &str) -> Result<Self, StatusError> {
        let Ok(path) = percent_decode_str(path).decode_utf8() else {
            return Err(StatusError::new(
                StatusCode::BAD_REQUEST,
                "the path is not UTF-8",
            ));
        };
        let segments: Vec<&str> = path.trim_matches('/').split('/').collect();
        let (namespace, resource, rest) = match segments.as_slice() {
            [
                "apis",
                names::GROUP,
                names::VERSION,
                "namespaces",
                namespace,
                resource,
                rest @ ..,
            ] => (*namespace, *resource, rest),
            ["apis", names::GROUP, names::VERSION, resource, rest @ ..] => ("", *resource, rest),
            _ => return Ok(Self::Path(format!("/{}", segments.join("/")))),
        };
        if let Some(segment) = segments.iter().find(|segment| !is_segment(segment)) {
            return Err(StatusError::new(
                StatusCode::BAD_REQUEST,
                format!("the path has the invalid segment {segment:?}"),
            ));
        }
        let (name, subresource) = rest
            .split_first()
            .map_or(("", String::new()), |(name, rest)| (name, rest.join("/")));
        Ok(Self::Resource {
            namespace: namespace.into(),
            resource: resource.into(),
            name: name.into(),
            subresource,
        })
    }
}

fn is_segment(text: &str) -> bool {
    !["", ".", ".."].contains(&text) && !text.contains(['/', '%'])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::tests::jumbles;

    fn request(method: Method, rest: &str) -> Option<RequestInfo> {
        RequestInfo::parse(
            &method,
            &format!("/apis/daemonset-scale.io/v1{rest}").parse().ok()?,
            HeaderMap::new(),
        )
        .ok()
    }

    #[test]
    fn verbs_are_those_of_rbac() {
        for (method, rest, verb) in [
            (Method::GET, "", "get"),
            (Method::GET, "/daemonsets?watch=false", "list"),
            (Method::GET, "/daemonsets?watch", "watch"),
            (Method::HEAD, "/namespaces/n/daemonsets/a/", "get"),
            (Method::PUT, "/namespaces/n/daemonsets/a/scale", "update"),
            (
                Method::DELETE,
                "/namespaces/n/daemonsets",
                "deletecollection",
            ),
        ] {
            assert_eq!(request(method, rest).unwrap().verb, verb, "{rest}");
        }
    }

    #[test]
    fn only_an_exact_field_selector_names_a_list() {
        for (selector, name) in [
            ("metadata.name=a", "a"),
            ("x=y,metadata.name==a", "a"),
            ("metadata.name!=a", ""),
            ("x=%5C,metadata.name=a", ""),
        ] {
            assert_eq!(
                request(
                    Method::GET,
                    &format!("/daemonsets?fieldSelector={selector}")
                )
                .unwrap()
                .selected("metadata.name"),
                name
            );
        }
    }

    #[test]
    fn any_url_routes_to_plain_names_or_is_refused() {
        let pieces = [
            "/namespaces/n/daemonsets",
            "/a",
            "/scale",
            "/",
            "..",
            "%2F",
            "%25",
            "%ff",
            "?",
            "&limit=",
            "-1",
            "&continue=",
        ];
        let mut objects = 0;
        for request in jumbles(&pieces).filter_map(|rest| request(Method::GET, &rest)) {
            assert!(
                request
                    .limit()
                    .map_or_else(|failure| failure.code() == 400, |limit| limit != Some(0))
            );
            if let Ok(Route::Parent { namespace, name } | Route::Scale { namespace, name }) =
                request.route()
            {
                assert!(
                    [namespace, name]
                        .iter()
                        .all(|part| !["", ".", ".."].contains(part) && !part.contains(['/', '%']))
                );
                objects += 1;
            }
        }
        assert!(objects > 0);
    }
}
