//! Stand-ins on loopback: a web server, an awkward cloud, and Ray's GCS and Jobs API.

mod cloud;
mod dashboard;
mod gcs;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

pub(crate) use cloud::Cloud;

pub(crate) struct Request {
    pub(crate) path: String,
    /// In lower case, as one text.
    pub(crate) headers: String,
    pub(crate) body: Vec<u8>,
}

/// A status, which more header lines may follow, and a body. With none, the connection is dropped.
pub(crate) type Reply = Option<(String, Vec<u8>)>;

pub(crate) fn reply(status: &str, body: impl ToString) -> Reply {
    Some((status.to_owned(), body.to_string().into_bytes()))
}

fn answer(mut stream: TcpStream, handle: &dyn Fn(Request) -> Reply) -> Option<()> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = (&mut reader)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let (path, headers) = (
        head.first()?.split(' ').nth(1)?.to_owned(),
        head[1..].join("\n").to_lowercase(),
    );
    let length = headers
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let (status, body) = handle(Request {
        path,
        headers,
        body,
    })?;
    let length = if status.contains("content-length") {
        String::new()
    } else {
        format!("content-length: {}\r\n", body.len())
    };
    let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\n{length}\r\n");
    stream.write_all(&[head.as_bytes(), &body].concat()).ok()
}

/// Serves until the tests end, and gives its URL.
pub(crate) fn serve(handle: impl Fn(Request) -> Reply + Send + Sync + 'static) -> String {
    serve_at("127.0.0.1:0", handle)
}

pub(crate) fn serve_at(
    address: &str,
    handle: impl Fn(Request) -> Reply + Send + Sync + 'static,
) -> String {
    let (listener, handle) = (TcpListener::bind(address).unwrap(), Arc::new(handle));
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            std::thread::spawn(move || answer(stream, &*handle));
        }
    });
    url
}
