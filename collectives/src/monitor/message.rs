//! What monitors ask and tell each other, and what they tell `rankwise status`.

use super::report::{JobStatus, RankStatus};
use super::straggler::Sample;
use crate::fields::{Reader, Writer};
use crate::health::{State, Status};
use crate::schedule::MAX_RANKS;
use crate::site::MAX_STACK_BYTES;

/// A message starts with this where a notice has the id of its group, which has only 63 bits.
pub(super) const MARK: [u8; 8] = [0xff; 8];
/// What a rank says first on its status socket. The last byte is the version.
pub(super) const GREETING: &[u8] = b"rankwise status\x01";
pub(super) const MAX_NAME_BYTES: usize = 1024;
pub(super) const MAX_GROUPS: usize = 64;

const STATES: [State; 8] = [
    State::Running,
    State::Waiting,
    State::Paused,
    State::Failed,
    State::Left,
    State::Dead,
    State::Stopped,
    State::Unresponsive,
];

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Question {
    Sample {
        wants_run_delay: bool,
    },
    Status,
    /// Only for these ranks, whose first answers may be stuck in a rank that passes nothing on.
    StatusAgain(Vec<usize>),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Answer {
    Sample(Sample),
    /// With the stack.
    Status(Status, String),
}

/// `serial` counts the questions of the rank that asks.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Message {
    Question { serial: u64, question: Question },
    Answer { asker: usize, serial: u64, answer: Answer },
}

impl Writer {
    fn sample(&mut self, it: &Sample) -> &mut Self {
        self.vec(&it.groups).time(it.elapsed).time(it.symmetric).time(it.rooted).time(it.messages);
        self.time(it.cpu).option(it.run_delay, Self::time).word(it.directions)
    }

    fn reading(&mut self, it: &Status) -> &mut Self {
        self.word(it.state as u8).option(it.call, Self::call);
        self.option(it.site.as_ref(), |to, site| to.site(site, None));
        self.ranks(&it.waits_for).time(it.waiting).time(it.waited).time(it.elapsed).word(it.steps)
    }
}

impl Reader<'_> {
    fn state(&mut self) -> Option<State> {
        STATES.get(self.number::<usize>()?).copied()
    }

    fn sample(&mut self) -> Option<Sample> {
        Some(Sample {
            groups: self.vec(MAX_GROUPS)?,
            elapsed: self.time()?,
            symmetric: self.time()?,
            rooted: self.time()?,
            messages: self.time()?,
            cpu: self.time()?,
            run_delay: self.option(Self::time)?,
            directions: self.number()?,
        })
    }

    fn reading(&mut self) -> Option<Status> {
        Some(Status {
            state: self.state()?,
            call: self.option(Self::call)?,
            site: self.option(|it| it.site(None))?,
            waits_for: self.ranks()?,
            waiting: self.time()?,
            waited: self.time()?,
            elapsed: self.time()?,
            steps: self.word()?,
        })
    }
}

impl Message {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut to = Writer::new();
        to.word(u64::from_le_bytes(MARK));
        match self {
            Self::Question { serial, question } => match (to.word(*serial), question) {
                (to, Question::Sample { wants_run_delay }) => to.word(0u8).word(*wants_run_delay),
                (to, Question::Status) => to.word(1u8),
                (to, Question::StatusAgain(ranks)) => to.word(2u8).ranks(ranks),
            },
            Self::Answer { asker, serial, answer } => match (to.word(*serial), answer) {
                (to, Answer::Sample(it)) => to.word(3u8).sample(it),
                (to, Answer::Status(it, stack)) => to.word(4u8).reading(it).text(stack),
            }
            .word(*asker as u64),
        };
        to.into_bytes()
    }

    /// `None` if the bytes are malformed for a job of `size` ranks.
    pub(super) fn decode(bytes: &[u8], size: usize) -> Option<Self> {
        let mut from = Reader::new(bytes.strip_prefix(&MARK)?, size);
        let serial = from.word()?;
        let ask = |question| Some(Self::Question { serial, question });
        let answer = match from.word()? {
            0 => return ask(Question::Sample { wants_run_delay: from.word()? != 0 }),
            1 => return ask(Question::Status),
            2 => return ask(Question::StatusAgain(from.ranks()?)),
            3 => Answer::Sample(from.sample()?),
            4 => Answer::Status(from.reading()?, from.printable(MAX_STACK_BYTES)?),
            _ => return None,
        };
        Some(Self::Answer { asker: from.number()?, serial, answer })
    }
}

impl JobStatus {
    /// The longest encoding for a job of `size` ranks.
    pub(super) fn max_bytes(size: usize) -> usize {
        (size + 1) * (MAX_STACK_BYTES + 2 * MAX_NAME_BYTES + 4 * size)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut to = Writer::new();
        to.word(self.ranks.len() as u64).text(&self.command);
        for it in &self.ranks {
            to.text(&it.host).option(it.pid, Writer::word).word(it.state as u8);
            to.option(it.status.as_ref(), Writer::reading).text(&it.stack);
        }
        to.into_bytes()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut from = Reader::new(bytes, 0);
        from.world_size = from.number().filter(|&size| size <= MAX_RANKS)?;
        let command = from.printable(MAX_NAME_BYTES)?;
        let ranks = (0..from.world_size).map(|_| {
            Some(RankStatus {
                host: from.printable(MAX_NAME_BYTES)?,
                pid: from.option(Reader::number)?,
                state: from.state()?,
                status: from.option(Reader::reading)?,
                stack: from.printable(MAX_STACK_BYTES)?,
            })
        });
        Some(Self { command, ranks: ranks.collect::<Option<_>>()? })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Call;
    use crate::site::Site;

    fn status(state: State) -> Status {
        let [waiting, waited, elapsed] = [1, 2, 3].map(Duration::from_millis);
        let (call, site) =
            (Some(Call([1, 11, 3, 4])), Some(Site::new("é.py", 4).with_through("b/c.py:1")));
        Status { state, call, site, waits_for: vec![0, 3], waiting, waited, elapsed, steps: 9 }
    }

    fn messages() -> Vec<Message> {
        let [elapsed, symmetric, rooted, messages, cpu] = [9, 1, 2, 3, 5].map(Duration::from_secs);
        let (run_delay, groups) = (Some(Duration::from_secs(4)), vec![0, 77]);
        let sample =
            Sample { elapsed, symmetric, rooted, messages, cpu, run_delay, directions: 2, groups };
        let questions = [
            Question::Sample { wants_run_delay: true },
            Question::Status,
            Question::StatusAgain(vec![1, 2]),
        ];
        let answers =
            [Answer::Sample(sample), Answer::Status(status(State::Waiting), "a\nb".into())];
        let questions = questions.map(|question| Message::Question { serial: 5, question });
        let answers = answers.map(|answer| Message::Answer { asker: 3, serial: 6, answer });
        questions.into_iter().chain(answers).collect()
    }

    #[test]
    fn messages_and_reports_round_trip() {
        for message in messages() {
            assert_eq!(Message::decode(&message.encode(), 4), Some(message));
        }
        let ranks = STATES.map(|state| {
            let (status, stack) = (Some(status(state)), "here".into());
            RankStatus { host: "h".into(), pid: Some(7), state, status, stack }
        });
        let job = JobStatus { command: "train".into(), ranks: ranks.into() };
        assert_eq!(JobStatus::decode(&job.encode()), Some(job));
    }

    #[test]
    fn a_damaged_message_names_no_unknown_rank_and_is_safe_to_print() {
        let (messages, mut random) = (messages(), fastrand::Rng::with_seed(8));
        for _ in 0..20_000 {
            let mut bytes = messages[random.usize(..messages.len())].encode();
            let index = random.usize(..bytes.len());
            bytes[index] = random.u8(..);
            bytes.truncate(random.usize(..4 * bytes.len()));
            if let Some(Message::Answer { answer: Answer::Status(status, stack), .. }) =
                Message::decode(&bytes, 4)
            {
                assert!(status.waits_for.iter().all(|&rank| rank < 4));
                let text = format!(
                    "{stack}{:?}{}",
                    status.call,
                    status.site.map_or(String::new(), |it| it.to_string())
                );
                assert!(text.chars().all(|it| it == '\n' || !it.is_control()));
            }
        }
    }
}
