//! Which proxy Go, and so kubectl, takes from the environment. kube's rules differ for loopback and for domains.

use std::net::IpAddr;

use http::{Uri, uri::InvalidUri};
use ipnet::IpNet;

/// The upper-case name comes first, and an empty value counts as none.
pub fn variable(name: &str) -> Option<String> {
    [name.to_owned(), name.to_lowercase()].iter().filter_map(|name| std::env::var(name).ok()).find(|it| !it.is_empty())
}

pub fn from_environment(server: &Uri) -> Result<Option<Uri>, InvalidUri> {
    let name = if server.scheme_str() == Some("http") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let proxy = variable(name).filter(|_| !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()));
    proxy.map(|proxy| if proxy.contains("://") { proxy } else { format!("http://{proxy}") }.parse()).transpose()
}

/// `NO_PROXY` with the same meaning to Go, and without the entries at which kube gives up.
pub fn tidied(no_proxy: &str) -> String {
    let entries = Vec::from_iter(no_proxy.split(',').map(str::trim));
    let is_readable = |entry: &&str| {
        entry.parse::<IpNet>().is_ok()
            || entry.parse::<IpAddr>().is_ok()
            || entry.parse::<Uri>().is_ok_and(|it| it.host().is_some())
    };
    if entries.contains(&"*") { "*".into() } else { Vec::from_iter(entries.into_iter().filter(is_readable)).join(",") }
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let port = server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 });
    let address = host.parse::<IpAddr>().ok();

    let covers = |entry: &str| {
        if let Ok(network) = entry.parse::<IpNet>() {
            return address.is_some_and(|address| network.contains(&address));
        }
        let name = match entry.rsplit_once(':').filter(|_| entry.parse::<IpAddr>().is_err()) {
            Some((name, stated)) if stated.parse() == Ok(port) => name,
            Some(_) => return false,
            None => entry,
        };
        let name = name.trim_matches(['[', ']']);
        match (address, name.trim_start_matches('*')) {
            (Some(address), _) => name.parse() == Ok(address),
            (None, "") => false,
            // With a dot in front, it stands for subdomains only.
            (None, domain) if domain.starts_with('.') => host.ends_with(domain),
            (None, _) => host == name || host.ends_with(&format!(".{name}")),
        }
    };
    let is_local = host == "localhost" || address.is_some_and(|address| address.is_loopback());
    is_local || no_proxy.to_lowercase().split(',').map(str::trim).any(|entry| entry == "*" || covers(entry))
}

#[test]
fn no_proxy_means_what_it_means_to_go() {
    for (server, no_proxy, expected) in [
        ("https://localhost:6443", "", true),
        ("https://127.8.0.1", "", true),
        ("https://[::1]:6443", "", true),
        ("https://api.example.com", ",, ,", false),
        ("https://api.example.com", "other.com, *", true),
        ("https://api.example.com", ",Example.com", true),
        ("https://badexample.com", "example.com", false),
        ("https://example.com", ".example.com,*.example.com", false),
        ("https://api.example.com", "*.example.com", true),
        ("https://api.example.com", "api.example.com:443", true),
        ("https://api.example.com:6443", "api.example.com:443", false),
        ("https://192.0.2.7:6443", "192.0.2.0/24", true),
        ("https://192.0.2.7:6443", "192.0.2.7:443,2.7", false),
        ("https://[2001:db8::1]", "2001:db8::1", true),
    ] {
        for no_proxy in [no_proxy, &tidied(no_proxy)] {
            assert_eq!(is_exempt(&server.parse().unwrap(), no_proxy), expected, "{server} with {no_proxy}");
        }
    }
}
