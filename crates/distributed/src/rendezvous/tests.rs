use super::*;

const LONG: Duration = Duration::from_secs(60);

fn open(ranks: usize, timeout: Duration) -> Invitation {
    let mut invitation =
        Invitation { address: Address::Network("127.0.0.1".into(), 0), token: "secret".into() };
    Hub::open(&mut invitation, ranks, vec![7], timeout).unwrap();
    invitation
}

fn join(invitation: &Invitation, rank: usize, ranks: usize) -> Connection {
    invitation.accept([rank, ranks], format!("host{}", rank / 2), LONG).unwrap()
}

fn assert_refused(mut connection: Connection, words: &str) {
    let answer = connection.1.next();
    assert!(
        matches!(&answer, Some(FromHub::Refused(reason)) if reason.contains(words)),
        "{answer:?}"
    );
    assert!(connection.1.next().is_none());
}

#[test]
fn strays_and_other_jobs_are_refused_and_harm_nothing() {
    let invitation = open(2, LONG);
    let mut first = join(&invitation, 0, 2);
    first.0.write_all(&line(&ToHub::Pulse(0, String::new()))).unwrap();
    assert!(matches!(first.1.next(), Some(FromHub::Pulse(_))));

    let stray = || TcpStream::connect(invitation.address.to_string()).unwrap();
    let _silent = stray();
    let mut browser = stray();
    let mut endless = stray();
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(browser.read(&mut [0]).unwrap_or(0), 0);
    assert!((0..1 << 12).any(|_| endless.write_all(&[b' '; 1 << 16]).is_err()), "it read 256 MiB");
    assert_refused(
        join(&Invitation { token: "guess!".into(), ..invitation.clone() }, 1, 2),
        "another job",
    );
    assert_refused(join(&invitation, 0, 2), "already has a rank 0");
    assert_refused(join(&invitation, 1, 3), "a job of 2, and rank 1 one of 3");
    assert_refused(join(&invitation, usize::MAX, 2), "a job of 2");

    for mut connection in [join(&invitation, 1, 2), first] {
        assert!(
            matches!(connection.1.next(), Some(FromHub::Welcome { nccl_id, .. }) if nccl_id == [7])
        );
    }
}

#[test]
fn a_failure_has_one_speaker_on_each_machine() {
    let invitation = open(4, LONG);
    let mut ranks = [0, 1, 2, 3].map(|rank| join(&invitation, rank, 4));
    let deputies = ranks
        .each_mut()
        .map(|rank| matches!(rank.1.next(), Some(FromHub::Welcome { deputy: true, .. })));
    assert_eq!(deputies, [false, true, true, false]);
    ranks[3].0.write_all(&line(&ToHub::Failed(Error::invalid("bad")))).unwrap();
    let speaks = ranks.each_mut().map(|rank| match rank.1.next() {
        Some(FromHub::Verdict(Verdict { error, origin: Some(3), speaks }))
            if error.exit_status() == 2 =>
        {
            speaks
        }
        other => panic!("{other:?}"),
    });
    assert_eq!(speaks, [true, false, false, true]);
}
