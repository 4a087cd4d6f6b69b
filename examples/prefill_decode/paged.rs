//! Many requests at once, with each actor's KV cache in a page pool.
//!
//! The prefiller publishes a request's pages and goes on to write the next one's. They come back
//! when the decoder has fetched them into its own pool, so a full pool holds the prefiller up.

use std::time::Duration;

use anyhow::{Context, Result};
use stayput::candle::{candle_core, from_candle, to_candle};
use stayput::pages::{Page, PageList, PagePool};
use stayput::prelude::*;

use crate::gpt2::{self, Gpt2, Job, ModelFile, Options};
use crate::{CHUNK_TOKENS as PAGE_TOKENS, advance};

/// How many requests a pool has room for. It is also the limit of the decoder's lane.
const REQUESTS_AT_ONCE: usize = 16;
const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Serialize, Deserialize)]
struct Prefilled {
    first_token: u32,
    prompt_tokens: usize,
    pages: PageList,
}

struct PagedServer {
    model: Gpt2,
    pool: PagePool,
    /// The last prompt and its pages, for the next to share if it starts the same.
    last: (Vec<u32>, Vec<Page>),
}

#[stayput::actor(lane(requests, limit = 16, unordered))]
impl PagedServer {
    fn new(file: ModelFile, pages: usize) -> Result<Self> {
        let layers = 0..file.config.n_layer;
        let model = Gpt2::load(file, layers)?;
        let page_shape = [PAGE_TOKENS, model.cache_width()];
        let pool = PagePool::new(Device::current(), DType::F32, &page_shape, pages)?;
        Ok(Self { model, pool, last: Default::default() })
    }

    async fn prefill(&mut self, prompt: Vec<u32>) -> Result<Prefilled> {
        let (last_prompt, mut pages) = std::mem::take(&mut self.last);
        // The last token is always run, for the sake of its output.
        let same = prompt[..prompt.len() - 1].iter().zip(last_prompt).take_while(|(a, b)| *a == b);
        pages.truncate(same.count() / PAGE_TOKENS);
        let shared_tokens = pages.len() * PAGE_TOKENS;
        let first_token = self.extend(&mut pages, shared_tokens, &prompt[shared_tokens..]).await?;

        let (prompt_tokens, list) = (prompt.len(), self.pool.publish(&pages)?);
        self.last = (prompt, pages);
        Ok(Prefilled { first_token, prompt_tokens, pages: list })
    }

    #[stayput(lane = requests)]
    async fn decode(&self, prefilled: Prefilled, count: usize) -> Result<Vec<u32>> {
        let Prefilled { first_token, prompt_tokens, pages: list } = prefilled;
        let mut pages = self.pool.fetch(&list, PATIENCE).await?;
        drop(list); // the prefiller gets its pages back
        let mut tokens = vec![first_token];
        for done in 0..count - 1 {
            tokens.push(self.extend(&mut pages, prompt_tokens + done, &tokens[done..]).await?);
            tokio::task::yield_now().await; // the other requests take a step
        }
        Ok(tokens)
    }

    fn is_on_gpu(&self) -> bool {
        self.model.device.is_cuda()
    }

    /// Waits until every page is back, and says how many there are.
    async fn drain(&mut self) -> Result<usize> {
        self.last = Default::default();
        let all = self.pool.allocate_within(self.pool.pages(), Duration::from_secs(30)).await;
        Ok(all.context("some pages did not come back")?.len())
    }
}

impl PagedServer {
    /// Adds tokens to the `len` that are in `pages`, and gives the one that comes next.
    async fn extend(&self, pages: &mut Vec<Page>, len: usize, tokens: &[u32]) -> Result<u32> {
        let mut parts = vec![self.model.empty_cache()?];
        for page in pages.iter() {
            parts.push(to_candle(page.tensor(), &self.model.device)?);
        }
        let mut cache = candle_core::Tensor::cat(&parts, 0)?.narrow(0, 0, len)?;
        let next = advance(&self.model, tokens, &mut cache)?;

        let missing = (len + tokens.len()).div_ceil(PAGE_TOKENS) - pages.len();
        pages.extend(self.pool.allocate_within(missing, PATIENCE).await?);
        for position in len..len + tokens.len() {
            let row = from_candle(&cache.narrow(0, position, 1)?)?;
            pages[position / PAGE_TOKENS].write_block(&[position % PAGE_TOKENS, 0], &row)?;
        }
        Ok(next)
    }
}

pub async fn serve(options: &Options, job: &Job) -> Result<()> {
    let (count, longest) = (usize::from(options.tokens), job.prompts.iter().map(Vec::len).max());
    let server = |tokens: usize| {
        let pages = tokens.div_ceil(PAGE_TOKENS) * REQUESTS_AT_ONCE.min(job.prompts.len());
        options.place(PagedServer::spawn(&job.model, pages), 2).into_future()
    };
    let longest = longest.context("there is no prompt")?;
    let (prefiller, decoder) = tokio::try_join!(server(longest), server(longest + count))?;

    let request = |prompt| decoder.decode(prefiller.prefill(prompt), count);
    for answer in job.prompts.iter().map(request).collect::<Vec<_>>() {
        job.print(&answer.await?)?;
    }
    let (first, second) = (prefiller.drain().await?, decoder.drain().await?);
    eprintln!("every page came back: {first} of the prefiller's, {second} of the decoder's");
    gpt2::report(&decoder, decoder.is_on_gpu()).await
}
