//! What monitors ask and tell each other, and what they tell `rankwise status`.

use std::time::Duration;

use rankwise_wire::{Encoder, WireRead};

use super::report::{JobStatus, RankStatus};
use super::straggler::Sample;
use crate::Call;
use crate::health::{State, Status};
use crate::schedule::MAX_RANKS;
use crate::site::{MAX_FILE_BYTES, MAX_STACK_BYTES, MAX_THROUGH_BYTES, Site, printable};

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

struct Writer(Encoder);

impl Writer {
    fn word(&mut self, word: impl Into<u64>) -> &mut Self {
        self.0.value(word.into());
        self
    }

    fn time(&mut self, time: Duration) -> &mut Self {
        self.word(u64::try_from(time.as_nanos()).unwrap_or(u64::MAX))
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.0.str(text);
        self
    }

    fn ranks(&mut self, ranks: &[usize]) -> &mut Self {
        self.0.vec(&Vec::from_iter(ranks.iter().map(|&rank| rank as u32)));
        self
    }

    fn option<T>(
        &mut self,
        value: Option<T>,
        write: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.word(value.is_some());
        match value {
            Some(value) => write(self, value),
            None => self,
        }
    }

    fn sample(&mut self, it: &Sample) -> &mut Self {
        self.0.vec(&it.groups);
        self.time(it.elapsed).time(it.symmetric).time(it.rooted).time(it.messages);
        self.time(it.cpu).option(it.run_delay, Self::time).word(it.directions)
    }

    fn status(&mut self, it: &Status) -> &mut Self {
        self.word(it.state as u8);
        self.option(it.call, |to, call| call.0.into_iter().fold(to, Self::word));
        self.option(it.site.as_ref(), |to, site| {
            to.text(site.file()).word(site.line()).text(site.through().unwrap_or_default())
        });
        self.ranks(&it.waits_for).time(it.waiting).time(it.waited).time(it.elapsed).word(it.steps)
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    size: usize,
}

impl Reader<'_> {
    fn word<T: TryFrom<u64>>(&mut self) -> Option<T> {
        self.rest.recv_value::<u64>().ok()?.try_into().ok()
    }

    fn time(&mut self) -> Option<Duration> {
        self.word().map(Duration::from_nanos)
    }

    fn text(&mut self, limit: usize) -> Option<String> {
        Some(printable(&self.rest.recv_string(limit).ok()?, limit))
    }

    fn ranks(&mut self) -> Option<Vec<usize>> {
        let ranks = self.rest.recv_vec::<u32>(self.size).ok()?;
        ranks.into_iter().map(|it| Some(it as usize).filter(|&it| it < self.size)).collect()
    }

    fn option<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Option<T>> {
        if self.word::<u64>()? == 0 { Some(None) } else { read(self).map(Some) }
    }

    fn state(&mut self) -> Option<State> {
        STATES.get(self.word::<usize>()?).copied()
    }

    fn sample(&mut self) -> Option<Sample> {
        Some(Sample {
            groups: self.rest.recv_vec(MAX_GROUPS).ok()?,
            elapsed: self.time()?,
            symmetric: self.time()?,
            rooted: self.time()?,
            messages: self.time()?,
            cpu: self.time()?,
            run_delay: self.option(Self::time)?,
            directions: self.word()?,
        })
    }

    fn status(&mut self) -> Option<Status> {
        Some(Status {
            state: self.state()?,
            call: self.option(|it| it.rest.recv_value().ok().map(Call))?,
            site: self.option(|it| {
                let site = Site::new(&it.text(MAX_FILE_BYTES)?, it.word()?);
                Some(site.with_through(&it.text(MAX_THROUGH_BYTES)?))
            })?,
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
        let mut to = Writer(Encoder::new());
        to.0.bytes(&MARK);
        match self {
            Self::Question { serial, question } => match (to.word(*serial), question) {
                (to, Question::Sample { wants_run_delay }) => to.word(0u8).word(*wants_run_delay),
                (to, Question::Status) => to.word(1u8),
                (to, Question::StatusAgain(ranks)) => to.word(2u8).ranks(ranks),
            },
            Self::Answer { asker, serial, answer } => match (to.word(*serial), answer) {
                (to, Answer::Sample(it)) => to.word(3u8).sample(it),
                (to, Answer::Status(it, stack)) => to.word(4u8).status(it).text(stack),
            }
            .word(*asker as u64),
        };
        to.0.into_bytes()
    }

    /// `None` if the bytes are malformed for a job of `size` ranks.
    pub(super) fn decode(bytes: &[u8], size: usize) -> Option<Self> {
        let mut from = Reader { rest: bytes.strip_prefix(&MARK)?, size };
        let serial = from.word()?;
        let ask = |question| Some(Self::Question { serial, question });
        let answer = match from.word::<u8>()? {
            0 => return ask(Question::Sample { wants_run_delay: from.word::<u8>()? != 0 }),
            1 => return ask(Question::Status),
            2 => return ask(Question::StatusAgain(from.ranks()?)),
            3 => Answer::Sample(from.sample()?),
            4 => Answer::Status(from.status()?, from.text(MAX_STACK_BYTES)?),
            _ => return None,
        };
        Some(Self::Answer { asker: from.word()?, serial, answer })
    }
}

impl JobStatus {
    /// The longest encoding for a job of `size` ranks.
    pub(super) fn max_bytes(size: usize) -> usize {
        (size + 1) * (MAX_STACK_BYTES + 2 * MAX_NAME_BYTES + 4 * size)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut to = Writer(Encoder::new());
        to.word(self.ranks.len() as u64).text(&self.command);
        for it in &self.ranks {
            to.text(&it.host).option(it.pid, Writer::word).word(it.state as u8);
            to.option(it.status.as_ref(), Writer::status).text(&it.stack);
        }
        to.0.into_bytes()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut from = Reader { rest: bytes, size: 0 };
        from.size = from.word().filter(|&size| size <= MAX_RANKS)?;
        let command = from.text(MAX_NAME_BYTES)?;
        let ranks = (0..from.size).map(|_| {
            Some(RankStatus {
                host: from.text(MAX_NAME_BYTES)?,
                pid: from.option(Reader::word)?,
                state: from.state()?,
                status: from.option(Reader::status)?,
                stack: from.text(MAX_STACK_BYTES)?,
            })
        });
        Some(Self { command, ranks: ranks.collect::<Option<_>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
