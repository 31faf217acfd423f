use http::Request;
use serde_json::{Value, json};

use super::Subject;
use crate::ports::http::{HttpClient, Reply};

async fn get(client: &dyn HttpClient, url: &str) -> Result<Reply, String> {
    client.send(Request::get(url).body(Vec::new()).unwrap()).await
}

pub async fn health_needs_no_credentials_and_objects_do(subject: Subject<'_>) {
    let Subject { env, .. } = subject;
    let anonymous = env.clients.anonymous();
    get(&*anonymous, "https://127.0.0.1:10259/healthz").await.unwrap().healthy().unwrap();
    assert!(
        get(&*anonymous, "https://127.0.0.1:1/").await.is_err_and(|why| why.contains("refused"))
    );
    assert!(env.net.accepts("127.0.0.1:10259").await && !env.net.accepts("127.0.0.1:1").await);

    let api = env.clients.for_kubeconfig(&subject.master().profile().kubeconfig).await.unwrap();
    let namespace = |name| format!("{}/api/v1/namespaces/{name}", api.server);
    let found = get(&*api.authenticated, &namespace("kube-system")).await.unwrap();
    assert!(found.status == 200 && found.date.is_some() && found.body.contains("uid"));
    assert_eq!(get(&*api.authenticated, &namespace("missing")).await.unwrap().status, 404);
    assert_eq!(get(&*api.anonymous, &namespace("kube-system")).await.unwrap().status, 403);
}

pub async fn a_write_from_an_old_version_conflicts(subject: Subject<'_>) {
    let api =
        subject.env.clients.for_kubeconfig(&subject.master().profile().kubeconfig).await.unwrap();
    let url = format!("{}/api/v1/namespaces/kube-system/configmaps/kubeadm-config", api.server);
    let read = async || {
        serde_json::from_str::<Value>(&get(&*api.authenticated, &url).await.unwrap().body).unwrap()
    };
    let put = async |map: &Value| {
        let request = Request::put(&url).header("content-type", "application/json");
        api.authenticated.send(request.body(map.to_string().into()).unwrap()).await.unwrap().status
    };
    let mut map = read().await;
    map["metadata"]["labels"] = json!({"contract": subject.env.clock.random().to_string()});
    assert_eq!([put(&map).await, put(&map).await], [200, 409]);
    assert_eq!(read().await["metadata"]["labels"], map["metadata"]["labels"]);
}
