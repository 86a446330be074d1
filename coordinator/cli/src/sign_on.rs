//! The client's half of single sign-on: it sends a browser to the identity provider, and catches the code that comes back.

use std::{collections::HashMap, time::Duration};

use berth_protocol::{
    account::{SignOn, SignOnPage, TokenView, code_challenge},
    join::new_secret,
    secret::Secret,
    settings::is_private_url,
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::timeout,
};

use crate::{
    client::{Call, Client},
    failure::{Failure, Result},
    terminal,
};

const PATIENCE: Duration = Duration::from_secs(600);
const REQUEST_LIMIT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: u64 = 64 << 10;

type Answer = HashMap<String, String>;

/// Gives the token.
pub async fn run(client: &Client, page: SignOnPage, opens_browser: bool) -> Result<Secret> {
    if !is_private_url(&page.url) || page.url.contains(char::is_control) {
        return Err(Failure::own("the coordinator's sign-on page is not an https:// URL").advise("tell an admin"));
    }
    let (code_verifier, state) = (new_secret(), new_secret().0);
    let challenge = code_challenge(&code_verifier);
    let url = format!("{}&state={state}&code_challenge={challenge}&nonce={challenge}", page.url);
    let listener = TcpListener::bind(("127.0.0.1", page.redirect_port)).await;
    terminal::say(format_args!(
        "Sign on at:\n\n{url}\n\nIf the browser ends on a page that does not load, paste that page's address here."
    ));
    if opens_browser && terminal::can_ask() {
        terminal::open_browser(&url);
    }
    let late = |_| Failure::own("nobody signed on within 10 minutes").advise("run `berth login` again");
    let mut answer = timeout(PATIENCE, catch(listener.ok(), &state)).await.map_err(late)?;
    let Some(code) = answer.remove("code").map(Secret) else {
        let cause = answer.remove("error_description").or(answer.remove("error")).unwrap_or_default();
        return Err(Failure::own(format!("the identity provider refused: {cause:.200?}")));
    };
    let token: TokenView = client.call(&Call::post("/login".into(), &SignOn { code, code_verifier })).await?;
    Ok(token.token.unwrap_or_default())
}

/// Only one with our `state` is ours.
fn answer_in(address: &str, state: &str) -> Option<Answer> {
    let answer: Answer = serde_urlencoded::from_str(address.trim().split('#').next()?.split_once('?')?.1).ok()?;
    (answer.get("state")? == state).then_some(answer)
}

async fn catch(listener: Option<TcpListener>, state: &str) -> Answer {
    let (lines, mut pasted) = mpsc::channel(1);
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(std::io::Result::ok).try_for_each(|line| lines.blocking_send(line))
    });
    // A browser may open connections that it never uses.
    let mut visits = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some((socket, _)) = async { listener.as_ref()?.accept().await.ok() }, if visits.len() < 64 => {
                visits.push(timeout(REQUEST_LIMIT, greet(socket, state)));
            }
            Some(visit) = visits.next() => if let Ok(Some(answer)) = visit { return answer },
            Some(line) = pasted.recv() => match answer_in(&line, state) {
                Some(answer) => return answer,
                None => terminal::warn("that is not the address on which this sign-on ended"),
            },
            else => std::future::pending().await,
        }
    }
}

async fn greet(mut socket: TcpStream, state: &str) -> Option<Answer> {
    let mut lines = BufReader::new((&mut socket).take(MAX_REQUEST_BYTES)).lines();
    let answer = answer_in(lines.next_line().await.ok()??.split(' ').nth(1)?, state);
    while !lines.next_line().await.ok()??.is_empty() {}
    let (status, text) =
        if answer.is_some() { ("200 OK", "You can go back to your terminal.") } else { ("404 Not Found", "") };
    let _ = socket.write_all(format!("HTTP/1.0 {status}\r\nContent-Type: text/plain\r\n\r\n{text}\n").as_bytes()).await;
    answer
}
