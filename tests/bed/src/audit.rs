//! kube-apiserver's own record of what our account did, and of who called our API.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
};

use serde_json::{Value, json};

use crate::{Cluster, Json, OUR_ACCOUNT};

#[derive(Clone, Debug)]
pub struct Audited {
    pub user: String,
    pub verb: String,
    pub group: String,
    /// With its subresource, as in "daemonsets/scale".
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub code: i64,
}

impl Audited {
    /// A review only asks a question.
    pub fn is_our_write(&self) -> bool {
        self.user == OUR_ACCOUNT
            && !["get", "list", "watch"].contains(&&*self.verb)
            && !self.resource.ends_with("reviews")
    }
}

/// A benchmark leaves out calls to our API, since logging them would slow only our side.
pub fn policy(with_calls_to_us: bool) -> Value {
    let mut rules = vec![
        json!({"level": "Metadata", "users": [OUR_ACCOUNT], "verbs": ["watch"], "omitStages": ["ResponseComplete"]}),
        json!({"level": "None", "verbs": ["watch"]}),
        json!({"level": "Metadata", "users": [OUR_ACCOUNT]}),
    ];
    rules.extend(
        with_calls_to_us
            .then(|| json!({"level": "Metadata", "resources": [{"group": "daemonset-scale.io"}]})),
    );
    json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules})
}

impl Cluster {
    pub(crate) fn forget_audit(&self) {
        self.audit();
        self.audited.lock().unwrap().1.clear();
    }

    /// Since the scene began.
    pub fn audit(&self) -> Vec<Audited> {
        let parse = |event: Value| {
            let of = |field| event["objectRef"][field].text().to_owned();
            Audited {
                user: event["user"]["username"].text().into(),
                verb: event["verb"].text().into(),
                group: of("apiGroup"),
                resource: format!("{}/{}", of("resource"), of("subresource"))
                    .trim_end_matches('/')
                    .into(),
                namespace: of("namespace"),
                name: of("name"),
                code: event["responseStatus"]["code"].int(),
            }
        };
        let (offset, parsed) = &mut *self.audited.lock().unwrap();
        let mut news = String::new();
        let mut log = File::open(self.log_path("audit")).expect("the audit log");
        log.seek(SeekFrom::Start(*offset))
            .and_then(|_| log.read_to_string(&mut news))
            .expect("the audit log");
        for line in news
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
        {
            *offset += line.len() as u64;
            parsed.extend(serde_json::from_str(line).ok().map(parse));
        }
        parsed.clone()
    }
}
