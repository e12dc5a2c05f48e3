use http::{HeaderName, HeaderValue, Request, Version};
use proptest::collection::vec;
use proptest::prelude::*;
use tower_reprise::Body;

use crate::support::rig::*;

const URI: &str = "(https?|ws\\+x)://(me:pw@)?([a-zA-Z.]{1,12}|\\[::1\\])(:[0-9]{1,4})?(/[a-z%/{\"é]{0,9})?(\\?[a-z=&]{0,6})?\
                   |/[a-z/]{0,9}(\\?[a-z]{0,3})?|\\*|host:443";

proptest! {
    #![proptest_config(cases())]

    #[test]
    fn every_attempt_carries_the_same_head(
        method in "GET|PUT|get|[A-Z-]{1,20}",
        uri in URI,
        version in prop::sample::select(vec![Version::HTTP_10, Version::HTTP_11, Version::HTTP_2]),
        headers in vec(("accept|cookie|[ab]|[a-z!#'*+.^_`|~-]{1,70}", "[ -~\té]{0,300}", any::<bool>()), 0..40),
    ) {
        let request = Request::builder().method(&*method).uri(&uri).version(version).extension(7_u8);
        let mut request = request.body(Body::empty()).unwrap();
        for (name, value, sensitive) in headers {
            let mut value = HeaderValue::from_bytes(value.as_bytes()).unwrap();
            value.set_sensitive(sensitive);
            request.headers_mut().append(HeaderName::from_lowercase(name.as_bytes()).unwrap(), value);
        }
        let (.., script) = paused(play(exact().idempotent(true), [503, 503, 200], request));
        let heads = script.seen().into_iter().map(|seen| {
            let head = seen.head;
            let flagged = |(n, v): (&HeaderName, &HeaderValue)| (n.clone(), v.clone(), v.is_sensitive());
            let headers: Vec<_> = head.headers.iter().map(flagged).collect();
            let marker = head.extensions.get::<u8>().copied();
            (head.method, head.uri.to_string(), head.uri, head.version, headers, marker)
        });
        let heads: Vec<_> = heads.collect();
        prop_assert_eq!(&heads, &vec![heads[0].clone(); 3]);
        prop_assert_eq!(heads[0].5, Some(7));
    }
}
